"""Cross-compiles llmuxd for an ARM board and packs it with an installer that needs no pip or compiler."""

import argparse
import sys
from pathlib import Path

from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.pack import build_bundle
from llmuxd.tools.bundle.targets import TARGETS
from llmuxd.tools.bundle.toolchain import Toolchain
from llmuxd.tools.engine_source import cache_directory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m llmuxd.tools.bundle", description=__doc__)
    parser.add_argument("target", type=str.lower, choices=TARGETS)
    parser.add_argument(
        "--toolchain",
        metavar="PREFIX",
        help="what precedes gcc in a vendor's SDK, as in /sdk/bin/aarch64-linux-musl- (default: Debian's)",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, default=Path("dist"), help="default: dist")
    arguments = parser.parse_args()
    target = TARGETS[arguments.target]
    try:
        toolchain = Toolchain.find(arguments.toolchain or target.default_toolchain, target)
        print(build_bundle(target, toolchain, cache_directory() / "bundle", arguments.output))
    except (BundleError, OSError) as error:
        sys.exit(f"bundle: {error}")


if __name__ == "__main__":
    main()
