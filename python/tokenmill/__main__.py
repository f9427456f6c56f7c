from tokenmill._cli.main import main

main()
