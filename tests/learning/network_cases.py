"""Networks to compare, as plain data: the official trainer's Python reads this file too."""

VECTOR, IMAGE, ENTITIES = (1,), (1, 2, 2), (4, 1)
MEMORY = {"sequence_length": 4, "memory_size": 6}


def sensor(*shape, goal=False):
    return {"shape": shape, "properties": [VECTOR, ENTITIES, IMAGE][len(shape) - 1], "goal": goal}


def case(*sensors, shared_critic=False, **network):
    network = {"hidden_units": 12, "normalize": True, **network}
    return {"sensors": sensors, "network": network, "shared_critic": shared_critic}


CASES = {
    "simple": case(sensor(3, 21, 26), sensor(4), sensor(1, 20, 20)),
    "nature_cnn": case(sensor(2, 36, 44), vis_encode_type="nature_cnn"),
    "match3": case(sensor(2), sensor(4, 5, 7), vis_encode_type="match3"),
    "fully_connected": case(sensor(2, 3, 2), vis_encode_type="fully_connected"),
    "resnet": case(sensor(3, 15, 19), vis_encode_type="resnet"),
    "entities alone": case(sensor(5, 3)),
    "entities": case(sensor(4, 2), sensor(3), sensor(3, 5)),
    "goal": case(sensor(3), sensor(2, goal=True), num_layers=1),
    "goal ignored": case(sensor(3), sensor(2, goal=True), goal_conditioning_type="none"),
    "memory": case(sensor(3), memory=MEMORY),
    "shared critic": case(sensor(3), shared_critic=True),
    "everything": case(
        sensor(1, 20, 20, goal=True),
        sensor(4, 2),
        sensor(3),
        sensor(2, goal=True),
        shared_critic=True,
        memory=MEMORY,
        num_layers=3,
    ),
}
CONTINUOUS, BRANCHES = 2, (3, 2)
