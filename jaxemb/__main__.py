"""`python -m jaxemb`."""

import sys

from jaxemb.cli.main import main

sys.exit(main())
