from buzzactors.cli import main

main()
