from skymend.cli.main import run

run()
