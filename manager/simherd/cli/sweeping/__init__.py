"""The parts of `simherd sweep`. A trial is one choice of settings, with a run for each seed."""
