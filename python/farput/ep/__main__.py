"""`python -m farput.ep` prints the folder that, on PYTHONPATH, makes `import deep_ep` give ours."""

from ._drop_in import FOLDER

print(FOLDER)
