from hopline.tools.cli import main

main()
