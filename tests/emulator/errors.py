"""The ways in which an emulated launch fails."""


class LaunchRefused(Exception):
    """A GPU would refuse this launch or misread its arguments."""


class KernelFault(Exception):
    """The kernel did something that is undefined on a GPU."""
