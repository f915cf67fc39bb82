import sys

from llmuxd.tools.soak.command import main

sys.exit(main())
