import sys

from padertrainer.cli import main

sys.exit(main())
