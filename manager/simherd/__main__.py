import sys

from simherd.cli.main import main

sys.exit(main())
