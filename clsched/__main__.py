from clsched.cli import main

main()
