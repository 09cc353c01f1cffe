"""CUDA source, compiled at run time by the launchers in ``nmsparse._cuda``."""
