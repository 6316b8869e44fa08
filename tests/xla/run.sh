#!/usr/bin/env bash
# Trains on two of XLA's CPU devices: tests/xla/run.sh [FOLDER]. It needs Linux on x86-64, gcc, and 3 GB in FOLDER.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
venv=${1:-$root/.venv-xla}
python=$venv/bin/python

if ! "$python" -c 'import importlib.metadata as m; m.version("torch-xla"); m.version("pathspec")' 2>/dev/null; then
  python3 -m venv "$venv"
  # Without their dependencies, which are gigabytes of CUDA that a CPU does not need.
  "$python" -m pip install -q --no-deps 'torch==2.9.*' torch-xla==2.9.0 nvidia-cuda-runtime-cu12 nvidia-cuda-cupti-cu12
  "$python" -m pip install -q numpy filelock typing-extensions sympy networkx jinja2 fsspec absl-py pyyaml requests \
    psutil safetensors rich typer websockets cryptography pathspec
fi

# torch will not load without those libraries, though it never calls them, so ones with empty functions stand in.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
libpython=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
export LD_LIBRARY_PATH=$venv/stand-ins:$libpython
mkdir -p "$venv/stand-ins"
for name in $(ldd "$packages"/torch/lib/libtorch_{cuda,global_deps}.so 2>/dev/null | awk '/=> not found/ {print $1}' | sort -u); do
  gcc -shared -x c /dev/null -Wl,-soname,"$name" -o "$venv/stand-ins/$name"
done
if ! [ -e "$venv/stand-ins/libfunctions.so" ]; then
  ldd -r "$packages"/torch/lib/libtorch_{global_deps,cuda,python}.so 2>/dev/null |
    awk -F'[ ,\t]+' '/^undefined symbol: (cu|nccl|nv)/ {print "void " $3 "(void) {}"}' | sort -u |
    gcc -shared -fPIC -x c - -o "$venv/stand-ins/libfunctions.so"
fi
export LD_PRELOAD=$venv/stand-ins/libfunctions.so

# In a network namespace with no route out, since torch_xla may ask a cloud's metadata server about TPUs.
export TF_CPP_MIN_LOG_LEVEL=2 TPU_SKIP_MDS_QUERY=1 PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 PYTHONPATH=$root/src:$root/tests
cd "$(mktemp -d)"
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - "$python" "$root/tests/xla/on_two_devices.py"
