from libre_plug.cli.main import main

main()
