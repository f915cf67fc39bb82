"""`python -m llmuxd.daemon`, for installs with no entry points."""

from llmuxd.daemon.main import main

main()
