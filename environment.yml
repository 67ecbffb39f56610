# The conda part of the development environment; `make env` installs the rest with pip.
name: deep-forest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14  # must equal .python-version
  - pip
  - gz-sim=10.1
  - gz-transport14-python  # the newest client with a Python 3.14 build; works with the gz-sim 10 server
  - mesa-llvmpipe  # software rendering for machines without a GPU
  - libusb  # required to import Open3D
  - sqlite>=3.45  # older builds break `import sqlite3`
  - setuptools<80  # required by colcon
