"""Importing this lets code for mlagents-envs 1.1.0 run on simherd.

It changes what importing `mlagents_envs` and `mlagents` finds, in this process and in those that
`multiprocessing` starts from it. It changes nothing on disk.
"""

from simherd.compat.finder import NoCounterpart, install

__all__ = ["NoCounterpart"]

install()
