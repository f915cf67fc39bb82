#!/bin/sh
# Installs, upgrades or removes llmuxd on the board. See: ./install.sh --help
# Set PYTHON to use an interpreter other than python3.
set -eu

bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}

if ! command -v "$python" >/dev/null; then
	echo "install.sh: $python was not found; llmuxd needs Python 3.15 or later" >&2
	exit 1
fi

# Buildroot and Yocto leave parts of the standard library out, so this imports nothing that it has not checked.
exec "$python" -I -c '
import sys
if sys.version_info < (3, 15):
    sys.exit("install.sh: llmuxd needs Python 3.15 or later, and this is " + sys.version.split()[0])
bundle = sys.argv.pop(1)
missing = []
for module in open(bundle + "/python-modules.txt").read().split():
    try:
        __import__(module)
    except ImportError:
        missing.append(module)
if missing:
    sys.exit("install.sh: this Python lacks " + ", ".join(missing) + "; add to the board image what provides them")
sys.path.insert(0, bundle + "/packages")
from llmuxd.tools.bundle.install import main
sys.exit(main(bundle, sys.argv[1:]))
' "$bundle" "$@"
