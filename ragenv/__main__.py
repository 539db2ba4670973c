from ragenv.cli import main

raise SystemExit(main())
