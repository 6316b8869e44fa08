"""Facts and findings, for people. A healthy machine's fit one screen."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from potluck.hardware.diagnosis.facts import Facts, spelt
from potluck.utils.text import printable

_SHOWN = (
    "torchvision",
    "torchaudio",
    "torch-xla",
    "tensorflow",
    "tensorflow-gpu",
    "tensorflow-cpu",
    "jax",
    "numpy",
    "bitsandbytes",
)
_LABEL = 10


def as_text(known: Mapping[str, Any], findings: list[dict[str, Any]]) -> str:
    width = min(shutil.get_terminal_size((120, 24)).columns, 120)

    def wrapped(label: str, text: str) -> str:
        margins = {"initial_indent": label.ljust(_LABEL), "subsequent_indent": " " * _LABEL}
        return textwrap.fill(printable(text), width, break_long_words=False, break_on_hyphens=False, **margins)  # type: ignore[arg-type]

    lines = [wrapped(label, text) for label, text in _summary(Facts(known)) if text]
    for finding in findings:
        lines += ["", f"{finding['severity']}: {finding['code']}"]
        lines += [
            wrapped(f"  {label}", finding[key])
            for label, key in (("seen", "evidence"), ("cause", "cause"), ("fix", "fix"))
        ]
        # Never wrapped, so that they can be pasted.
        lines += [" " * _LABEL + printable(command) for command in finding["commands"]]
    errors = sum(finding["severity"] == "error" for finding in findings)
    is_partial = any(finding["code"].endswith("-hangs") for finding in findings)
    verdict = "Not everything could be examined." if is_partial else "Nothing is broken."
    return "\n".join([*lines, "", f"{errors} thing(s) to mend." if errors else verdict])


def _summary(facts: Facts) -> Iterator[tuple[str, str]]:
    known, torch = facts.known, facts.torch
    system = [" ".join(str(known[key]) for key in ("os", "os_version", "machine") if known.get(key))]
    system += [f"WSL {known.get('wsl')}"] * bool(known.get("wsl")) + ["in a container"] * bool(known.get("container"))
    yield "System", ", ".join(system + [f"{known.get('shm_mib')} MiB of shared memory"] * ("shm_mib" in known))
    yield "Python", " at ".join(str(known[key]) for key in ("python", "executable") if known.get(key))
    cards = [
        f"{count} x {gpu.name} ({gpu.architecture or f'capability {spelt(gpu.capability) or None}'})"
        for gpu, count in Counter(facts.gpus).items()
    ]
    none = "the Apple GPU" if torch.get("mps_available") else "none found"
    yield "GPUs", "; ".join([*(cards or [none]), *[f"driver {known.get('driver')}"] * bool(facts.driver)])
    if not torch:
        yield "PyTorch", "not installed"
    else:
        kinds = [
            f"for {name} {torch[key]}"
            for key, name in (("cuda", "CUDA"), ("hip", "ROCm"), ("xpu", "XPU"))
            if torch.get(key)
        ]
        kinds += ["without CUDA"] * facts.is_cpu_build + ["sees the GPU"] * bool(torch.get("cuda_available"))
        yield "PyTorch", ", ".join([str(torch.get("version") or "of unknown version"), *kinds])
    others = [f"{name} {facts.packages[name]}" for name in (*_SHOWN, "transformers") if name in facts.packages]
    yield "Packages", ", ".join(others)
    yield "Variables", " ".join(f"{name}={value}" for name, value in facts.env.items() if "VISIBLE" in name)
    yield from _trials(known.get("checks") or [])


def _trials(checks: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    def speed(device: str, test: str) -> str:
        check = next((c for c in checks if (c.get("device"), c.get("test")) == (device, test)), {})
        return "failed" if check.get("error") else f"{check['gflops']:,.0f}" if "gflops" in check else "none"

    for device in [str(check.get("device")) for check in checks if check.get("test") == "fp32 product"]:
        rates = (
            f"{p} {speed(device, f'{p} product')} / {speed(device, f'{p} convolution')}"
            for p in ("fp32", "fp16", "bf16")
        )
        yield device, f"GFLOPS{' a core' * (device == 'cpu')} in a product / a convolution: {', '.join(rates)}"
    for test, label in (("copy", "Copies"), ("all-reduce", "Two ranks")):
        tried = [check for check in checks if check.get("test") == test]
        wrong = sum(bool(check.get("error")) for check in tried)
        what = (
            "between GPUs" if test == "copy" else f"all-reduce over {' and '.join(str(c.get('device')) for c in tried)}"
        )
        yield label, f"{what}: {f'{wrong} failed' if wrong else 'right'}" if tried else ""
