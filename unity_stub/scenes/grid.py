"""What the scenes on a grid share."""

Cell = tuple[int, int]  # row, column

MOVES = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}  # up, down, left, right


def moved(cell: Cell, move: int) -> Cell:
    """Where `move` leads, walls aside. Unity does not check actions, so any other index stays."""
    down, right = MOVES.get(move, (0, 0))
    return cell[0] + down, cell[1] + right


def distance(a: Cell, b: Cell) -> int:
    """In moves, walls aside."""
    return abs(a[0] - b[0]) + abs(a[1] - b[1])
