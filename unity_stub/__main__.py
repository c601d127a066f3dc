from unity_stub.cli import main

raise SystemExit(main())
