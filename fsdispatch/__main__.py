from fsdispatch.cli import main

main()
