from ragenv_train.cli import main

raise SystemExit(main())
