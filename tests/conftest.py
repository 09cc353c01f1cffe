import pytest
from cuda import pathfinder
from hypothesis import HealthCheck, settings

from nmsparse._core.arrays import cuda
from nmsparse._dispatch import plans
from tests import devices, emulator

settings.register_profile(
    "nmsparse",
    derandomize=True,
    deadline=None,
    database=None,
    # `device` keeps no state between examples, and the first example compiles its kernels.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("nmsparse")

# CuPy takes whichever NVRTC is loaded, and an old PyTorch would load its own, whose machine code differs.
pathfinder.load_nvidia_dynamic_lib("nvrtc")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not devices.has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _nothing_remembered():
    """A test may replace what a planner reads, or make CuPy seem to have reached a GPU."""
    plans.find_plan.cache_clear()
    cuda._working.clear()


CUDA_DEVICES = [
    pytest.param("emulated", marks=pytest.mark.emulated),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def open_device(name, monkeypatch):
    if name == "emulated":
        emulator.install(monkeypatch)
    return devices.Gpu() if name == "gpu" else devices.Host(name)


@pytest.fixture(params=["cpu", *CUDA_DEVICES])
def device(request, monkeypatch):
    """Run the test on each back end. ``device.put`` and ``device.get`` carry NumPy arrays there and back."""
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=CUDA_DEVICES)
def cuda_device(request, monkeypatch):
    """Like ``device``, for tests that concern only the CUDA kernels."""
    return open_device(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    """The emulator alone; mark the test ``emulated``."""
    return open_device("emulated", monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    """The GPU alone; mark the test ``gpu``."""
    return open_device("gpu", monkeypatch)
