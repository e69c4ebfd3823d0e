import sys

from batchwell_service.cli import main

sys.exit(main())
