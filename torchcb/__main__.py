"""`python -m torchcb` is the torchcb command."""

from torchcb.cli import main

raise SystemExit(main())
