import argparse
import sys

from llmuxd.tools.pull import command

parser = argparse.ArgumentParser(prog="python -m llmuxd.tools.pull", description=command.__doc__)
parser.add_argument("--json", action="store_true")
command.add_arguments(parser)
sys.exit(command.run(parser.parse_args()))
