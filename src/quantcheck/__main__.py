from quantcheck._cli import main

main()
