"""Installs Windows Python and Windows wheels under Wine, on Linux for x86-64. dev.py calls it."""

import os
import shutil
import subprocess
import sys

PYTHON = "3.11"
_MICROSOFTS = "ucrtbase", "vcruntime140", "vcruntime140_1", "vcomp140", "concrt140"
_MICROSOFTS += tuple(f"msvcp140{part}" for part in ("", "_1", "_2", "_atomic_wait"))


def variables(folder):
    return {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Python comes with Microsoft's C runtime, and Wine 8's own lacks functions that NumPy calls.
        "WINEDLLOVERRIDES": f"{','.join(_MICROSOFTS)}=n,b;winedbg.exe,mscoree,mshtml=",
        # Wine 8 has no NUMA calls for OpenMP to place its threads with.
        "KMP_AFFINITY": "disabled",
    }


def install(folder, uv, requirements):
    if missing := [tool for tool in ("wine", "ld", "micromamba") if not shutil.which(tool)]:
        sys.exit(
            f"The Windows tests need {' and '.join(missing)}. On Debian: apt install wine wine64 binutils. "
            "For micromamba, which fetches Windows Python from conda-forge, see https://mamba.readthedocs.io"
        )
    shutil.rmtree(folder, ignore_errors=True)
    conda = "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--root-prefix", folder / "conda"
    _call("micromamba", "create", *conda, "--platform", "win-64", "--prefix", folder / "python", f"python={PYTHON}")
    # pip and its like, laid out as on Linux. Wine could take this folder for `Lib`.
    shutil.rmtree(folder / "python" / "lib", ignore_errors=True)
    for_windows = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON, "--only-binary", ":all:"
    _call(
        *uv, "pip", "install", "--quiet", *for_windows, "--target", folder / "python/Lib/site-packages", *requirements
    )
    _call("wine", "winecfg", "-v", "win10", env=os.environ | variables(folder))
    _add_random_numbers(folder)
    _call("wineserver", "--wait", env=os.environ | variables(folder))


def _add_random_numbers(folder):
    """Rust's standard library gets them from a DLL that Wine 8 lacks. This one forwards the call to an older one."""
    library, definition = folder / "prefix/drive_c/windows/system32/bcryptprimitives.dll", folder / "forward.def"
    if not library.exists():
        definition.write_text(f"LIBRARY {library.name}\nEXPORTS\n  ProcessPrng = advapi32.SystemFunction036\n")
        _call("ld", "--shared", "-m", "i386pep", "--entry", "0", "--output", library, definition)


def _call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL, **options)
