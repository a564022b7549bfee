#!/usr/bin/env bash
# Usage: scripts/check_install.sh
#
# Install the last commit outside the checkout, as a wheel and from its git URL, and run each.
# PYTHON names the interpreter that makes the environment (default: python3).
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
offer_help "$@"
unset PYTHONPATH

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv environment
python=$folder/environment/bin/python
PATH=$folder/environment/bin:$PATH
install_cpu_torch

url=git+file://$root
pip wheel --quiet --no-deps "$url"
for source in vp_xent-*.whl "$url"; do
    echo "== $source"
    pip install --quiet "$source"
    ls environment/lib/*/site-packages/vp_xent/py.typed
    vp-xent --version
    vp-xent verify
    OMP_NUM_THREADS=1 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
        -m vp_xent train --steps 3
    pip uninstall --quiet --yes vp-xent
done
