"""Runs in the Python that is examined, from 3.8 on, and imports nothing of Potluck: `probe.py OUTPUT WHAT [ARGS]`.

It appends what it learns to OUTPUT as it goes, and says what it is about to do, since any step may crash or hang.
"""

from __future__ import annotations

import ast
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import time
import warnings
from typing import Any

_RELATED = re.compile(
    r"torch(vision|audio|-xla)?|tensorflow(-gpu|-cpu|-intel|-macos|-metal)?|tf-nightly|keras|jax(lib|-cuda.*)?|libtpu"
    r"|numpy|transformers|accelerate|(pytorch-)?lightning|triton|nvidia-(cublas|cudnn|nccl|nvjitlink|cuda-runtime).*"
)


def tell(**news: Any) -> None:
    with open(sys.argv[1], "a", encoding="utf-8") as output:
        output.write(json.dumps(news) + "\n")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"


def load(name: str) -> Any:
    """None if it is not installed. A bare folder of that name is no package."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin in (None, "namespace"):
        return None
    tell(doing=f"import {name}", installed=True)
    return importlib.import_module(name)


def python() -> None:
    packages = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[_.]", "-", str(distribution.metadata["Name"]).lower())
        if _RELATED.fullmatch(name) and name not in packages:
            packages[name] = distribution.version
    facts = {"python": platform.python_version(), "executable": sys.executable, "machine": platform.machine()}
    tell(pip=importlib.util.find_spec("pip") is not None, packages=packages, **facts)
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-in", "sysctl.proc_translated"]
        # A child of this process would run natively, so it is told to run as this one does.
        done = subprocess.run(["/usr/bin/arch", f"-{platform.machine()}", *command], capture_output=True)
        tell(rosetta=done.stdout.strip() == b"1")


def training_arguments() -> None:
    """Read from the source, since importing transformers imports torch."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return
    with open(os.path.join(os.path.dirname(spec.origin), "training_args.py"), "rb") as source:
        for node in ast.parse(source.read()).body:
            if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments":
                tell(names=[getattr(f.target, "id", "") for f in node.body if isinstance(f, ast.AnnAssign)])


def describe_torch(torch: Any) -> dict[str, Any]:
    facts = {kind: getattr(torch.version, kind, None) for kind in ("cuda", "hip", "xpu")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        facts["cuda_available"] = torch.cuda.is_available()
        if facts["cuda_available"]:
            facts["arch_list"] = torch.cuda.get_arch_list()
            facts["devices"] = [card_of(torch, index) for index in range(torch.cuda.device_count())]
    if platform.system() == "Darwin" and hasattr(torch.backends, "mps"):
        facts["mps_available"] = torch.backends.mps.is_available()
    facts["warnings"] = [" ".join(str(warning.message).split())[:300] for warning in caught]
    return {"version": str(torch.__version__), **facts}


def card_of(torch: Any, index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    known = {"name": card.name, "memory_gib": round(card.total_memory / 2**30, 1)}
    if getattr(torch.version, "hip", None):
        return {**known, "architecture": getattr(card, "gcnArchName", "gfx").split(":")[0]}
    return {**known, "capability": f"{card.major}.{card.minor}"}


def torch_() -> None:
    torch = load("torch")
    if torch is None:
        return
    tell(doing="looking for GPUs", version=str(torch.__version__))
    facts = describe_torch(torch)
    tell(**facts)
    cards = [f"cuda:{index}" for index in range(len(facts.get("devices", [])))]
    others = [f"xpu:{index}" for index in range(torch.xpu.device_count())] if facts["xpu"] else []
    # Other probes run meanwhile, and threads that wait for a busy core would spoil the CPU's times.
    torch.set_num_threads(1)
    working = []
    for device in cards + others + ["mps"] * bool(facts.get("mps_available")) + ["cpu"]:
        if check("kernel", device, kernel, torch, device):
            working.append(device)
            for name, dtype in (("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)):
                for kind in ("product", "convolution"):
                    check(f"{name} {kind}", device, arithmetic, torch, device, dtype, kind)
    cards = [card for card in cards if card in working]
    for source in cards:
        for target in [card for card in cards if card != source]:
            check("copy", f"{source} to {target}", copy, torch, source, target)
    if cards and hasattr(torch.cuda, "is_bf16_supported"):
        tell(bf16_supported=torch.cuda.is_bf16_supported())


def check(test: str, device: str, work: Any, *arguments: Any) -> bool:
    entry = {"test": test, "device": device}
    tell(doing=entry)
    try:
        entry.update(work(*arguments) or {})
    except Exception as error:
        # A dtype that a device or an old torch simply lacks is no fault.
        is_absent = re.search(r"not implemented|not support|unsupported|only supported", str(error), re.IGNORECASE)
        entry["skipped" if is_absent and test[:4] in ("fp16", "bf16") else "error"] = first_line(error)
    tell(doing="finishing", check=entry)
    return "error" not in entry


def kernel(torch: Any, device: str) -> None:
    total = (torch.arange(1000.0, device=device) * 2).sum().item()
    if total != 999000:
        raise ValueError(f"a sum came out as {total}, not 999000")


def arithmetic(torch: Any, device: str, dtype: Any, kind: str) -> dict[str, float]:
    # A CPU without the instructions is a hundred times slower in half precision.
    side, image = (192, 16) if device == "cpu" else (2048, 128)
    if kind == "product":
        operands, work, flops = [torch.randn(side, side) for _ in range(2)], torch.mm, 2 * side**3
    else:
        operands, work = [torch.randn(2, 64, image, image), torch.randn(64, 64, 3, 3)], torch.conv2d
        flops = 2 * 2 * (image - 2) ** 2 * 64 * 64 * 9
    expected, placed = work(*operands), [operand.to(device, dtype) for operand in operands]
    result = work(*placed).float().cpu()
    if not result.isfinite().all():
        raise ValueError("the result holds NaN or infinity")
    if (result - expected).norm() > 0.03 * expected.norm():
        raise ValueError("the result is far from the CPU's in fp32")
    times, repeats = [], 1 if device == "cpu" else 10
    for _ in range(3):
        started = time.perf_counter()
        # Reading one value waits for the device.
        [work(*placed) for _ in range(repeats)][-1].flatten()[0].item()
        times.append((time.perf_counter() - started) / repeats)
    return {"seconds": min(times), "gflops": round(flops / min(times) / 1e9, 1)}


def copy(torch: Any, source: str, target: str) -> None:
    values = torch.rand(1 << 20)
    if not torch.equal(values.to(source).to(target).cpu(), values):
        raise ValueError("other values arrived than were sent")


def all_reduce(rank: str, store: str) -> None:
    torch = load("torch")
    dist = torch and importlib.import_module("torch.distributed")
    if not dist or not dist.is_available():
        return

    def add(device: str, group: Any) -> None:
        values = torch.full((1 << 16,), int(rank) + 1.0, device=device)
        dist.all_reduce(values, group=group)
        if not bool((values == 3).all()):
            raise ValueError("1 + 2 did not come out as 3")

    def on_the_cpu() -> None:
        dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=int(rank), world_size=2)
        add("cpu", None)

    def on_gpus() -> None:
        torch.cuda.set_device(int(rank))
        add("cuda", dist.new_group(backend="nccl"))

    if check("all-reduce", "gloo", on_the_cpu) and torch.cuda.device_count() > 1 and dist.is_nccl_available():
        check("all-reduce", "nccl", on_gpus)


def bitsandbytes() -> None:
    # It would look on the Hub for a faster CPU kernel.
    os.environ["HF_HUB_OFFLINE"] = "1"
    module = load("bitsandbytes")
    if module is None:
        return
    torch = sys.modules["torch"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tell(doing="training a 4-bit layer", version=getattr(module, "__version__", None), device=device)
    layer, x = module.nn.Linear4bit(128, 128, bias=False, quant_type="nf4"), torch.randn(8, 128)
    weight, placed = layer.weight.data.clone(), x.to(device, copy=True).requires_grad_()
    (result := layer.to(device)(placed)).sum().backward()
    for found, expected in ((result, x @ weight.T), (placed.grad, weight.sum(0).expand(8, -1))):
        # 4 bits are about a tenth off.
        if not (found.detach().cpu() - expected).norm() < 0.25 * expected.norm():
            raise ValueError(f"a 4-bit layer gives wrong values on {device}")


def tensorflow() -> None:
    module = load("tensorflow")
    if module is not None:
        built: Any = getattr(module.sysconfig, "get_build_info", dict)()
        tell(
            doing="looking for GPUs",
            version=module.__version__,
            cuda=built.get("cuda_version"),
            cudnn=built.get("cudnn_version"),
        )
        tell(gpus=len(module.config.experimental.list_physical_devices("GPU")))


def jax() -> None:
    module = load("jax")
    if module is not None:
        tell(doing="looking for devices", version=module.__version__)
        tell(backend=module.default_backend(), devices=module.device_count())


def torch_xla() -> None:
    module = load("torch_xla")
    if module is not None:
        tell(version=getattr(module, "__version__", None))


if __name__ == "__main__":
    # This file's neighbours must not be taken for the modules that a framework imports.
    sys.path[:] = [
        folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))
    ]
    try:
        globals()[{"torch": "torch_"}.get(sys.argv[2], sys.argv[2])](*sys.argv[3:])
    except BaseException as error:
        tell(error=first_line(error), failure="error")
    tell(doing=None)
    # At once, since a framework may hang or crash as it shuts down.
    os._exit(0)
