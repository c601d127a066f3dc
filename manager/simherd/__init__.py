"""A supervised herd of simulators, and a trainer for Unity ML-Agents projects."""
