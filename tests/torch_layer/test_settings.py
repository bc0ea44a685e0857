import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends import cuda, cudnn
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel

import abreast
from abreast._torch.modes import default_device
from abreast._torch.settings import Settings, attention_order, set_attention_order
from tests.support import Function, Twins, lopsided, loss_of, mlp
from tests.torch_layer.support import switched

SETTINGS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "autocast to float16": lambda: torch.autocast("cpu", torch.float16),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.float32, torch.float64),
    "matmul precision": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "reduced precision in attention": lambda: switched(cuda.allow_fp16_bf16_reduction_math_sdp, True, False),
    "default device": lambda: torch.device("cuda"),
    "default device for good": lambda: switched(torch.set_default_device, "cuda", None),
    "anomaly mode": lambda: switched(torch.set_anomaly_enabled, True, False),
}


def report(self, x):
    """Each row says which settings its replica ran under."""
    seen = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and 1 + (torch.get_autocast_dtype("cpu") == torch.float16),
        torch.get_default_dtype() == torch.float32,
        torch.backends.mkldnn.matmul.fp32_precision == "bf16",
        torch.are_deterministic_algorithms_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        default_device() == torch.device("cuda"),
        torch.is_anomaly_enabled(),
    ]
    return torch.tensor(list(map(int, seen)), device="cpu").expand(len(x), -1)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_holds_in_every_replica_and_ends_with_its_block(setting):
    twins, x = Twins(Function(report)), lopsided(6, 4)
    with SETTINGS[setting]():
        inside, expected = (model(x) for model in twins)
    assert inside.equal(expected)
    assert (twins.status.split_calls, twins.status.whole_calls) == (1, 0)
    assert not twins.compare(lambda model: model(x)).equal(inside)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batch_norm_trains_its_estimates_without_gradients_and_learns_afterwards(mode):
    twins = Twins(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
    with mode():
        x = lopsided(6, 4)
        assert twins.compare(lambda model: model(x)).is_inference() == (mode is torch.inference_mode)
    twins.step(lopsided(6, 4))


def test_autocast_gives_low_precision_outputs_and_full_precision_gradients(replicas):
    torch.set_default_dtype(torch.float32)
    twins = Twins(nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(24, 3)), replicas)
    x = lopsided(32, 4, 5)

    def results(model, dtype):
        model.zero_grad()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = model(x)
        assert output.dtype == dtype
        loss_of(output.float()).backward()
        return torch.cat([output.float().flatten(), *(parameter.grad.flatten() for parameter in model.parameters())])

    exact = results(twins.plain, torch.float32)
    ours, plain = (results(model, torch.bfloat16) for model in twins)
    assert 0 < (ours - exact).norm() < 2 * (plain - exact).norm()
    assert twins.status.split_calls == 1
    assert {parameter.grad.dtype for parameter in twins.model.parameters()} == {torch.float32}


def test_a_model_in_half_precision_is_split():
    twins = Twins(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).bfloat16())
    x = lopsided(32, 4).bfloat16()
    twins.compare(lambda model: model(x), rtol=2**-6, atol=2**-6)  # Four units in the last place.


def test_under_the_meta_device_a_call_runs_whole():
    model, x = abreast.parallelize(mlp(), 2), lopsided(6, 4)
    with torch.device("meta"), pytest.warns(abreast.NotSplitWarning, match="DeviceContext"):
        model(x)


def test_check_allows_for_the_matmul_precision():
    torch.set_default_dtype(torch.float32)
    slightly_off = abreast.rowwise(lambda x: x * (1 + len(x) / 1000))
    model, x = Function(lambda self, x: slightly_off(self.net(x)), net=mlp()), lopsided(6, 4)
    assert not abreast.check(model, x).ok
    with SETTINGS["matmul precision"]():
        assert abreast.check(model, x).ok


def attribute(owner, name, value):
    return lambda: getattr(owner, name), lambda it: setattr(owner, name, it), value


def reduction(kind):
    name = f"allow_{kind}_reduced_precision_reduction"
    flags = name, f"{name}_split_k"
    return lambda: [getattr(cuda.matmul, it) for it in flags], attribute(cuda.matmul, name, None)[1], [False, False]


FOR_GPUS = {
    "benchmark": attribute(cudnn, "benchmark", True),
    "fp16 accumulation": attribute(cuda.matmul, "allow_fp16_accumulation", True),
    "fp16 reduction": reduction("fp16"),
    "bf16 reduction": reduction("bf16"),
    "TF32": attribute(cuda.matmul, "allow_tf32", True),
    "attention order": (attention_order, set_attention_order, attention_order()[::-1]),
}
if hasattr(cudnn, "depthwise_kernel"):
    FOR_GPUS["depthwise kernel"] = attribute(cudnn, "depthwise_kernel", "native")
if cuda.is_built():
    FOR_GPUS["benchmark limit"] = attribute(cudnn, "benchmark_limit", 3)
    for library, choice in {cuda.preferred_blas_library: "cublaslt", cuda.preferred_linalg_library: "cusolver"}.items():
        FOR_GPUS[choice] = lambda get=library: get().name.lower(), library, choice


@pytest.mark.parametrize("setting", FOR_GPUS)
def test_a_setting_for_gpus_is_taken_over_and_taken_back(setting):
    get, set_to, value = FOR_GPUS[setting]
    before, usual = get(), Settings.capture("cuda", "cuda")
    set_to(value)
    try:
        changed = pickle.loads(pickle.dumps(Settings.capture("cuda", "cuda")))
        usual.adopt_process_wide()
        assert get() == before
        changed.adopt_process_wide()
        assert get() == value
    finally:
        usual.adopt_process_wide()


def test_another_implementation_of_flash_attention_is_taken_over_and_taken_back():
    attention.register_flash_attention_impl("ours", register_fn=lambda: SimpleNamespace(remove=lambda: None))
    usual = Settings.capture("cuda", "cuda")
    attention.activate_flash_attention_impl("ours")
    changed, found = Settings.capture("cuda", "cuda"), []
    for settings in (usual, changed, usual):
        settings.adopt_process_wide()
        found.append(attention.current_flash_attention_impl())
    assert found == [None, "ours", None]


def test_gpu_replicas_take_over_a_cpu_callers_autocast():
    with torch.autocast("cpu"):
        settings = Settings.capture("cpu", "cuda")
    assert dict(settings.thread.autocast) == {"cpu": torch.bfloat16, "cuda": torch.bfloat16}


@pytest.mark.parametrize(
    ("default", "home", "replicas", "expected"),
    [
        ("cuda:1", "cuda", "cuda", "cuda:1"),
        ("cuda:1", "cpu", "cuda", "cuda"),
        ("cuda", "cuda", "cpu", "cpu"),
        ("cpu", "cpu", "cuda", "cpu"),
    ],
)
def test_the_default_device_of_replicas_on_another_type_of_device(default, home, replicas, expected):
    with torch.device(default):
        assert Settings.capture(home, replicas).thread.device == torch.device(expected)


def attending(self, x):
    """Attend within all rows, and within a single one. The view needs the layout that the fused kernels give."""
    query = self.project(x).unflatten(-1, (2, 64)).transpose(1, 2)
    parts = query, query[-1].unsqueeze(0)
    return [F.scaled_dot_product_attention(it, it, it).transpose(1, 2).view(len(it), -1) for it in parts]


@pytest.mark.parametrize("rows", [2, 9])
def test_forced_flash_attention_in_half_precision(rows, replicas):
    twins = Twins(Function(attending, project=nn.Linear(4, 128)).bfloat16(), replicas)
    x = lopsided(rows, 160, 4).bfloat16()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        twins.compare(lambda model: model(x), rtol=2**-6, atol=2**-6)
