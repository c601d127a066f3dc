"""The parts of `simherd replay`: finding a recording, starting its simulator, and comparing."""
