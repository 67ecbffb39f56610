CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
UV := $(shell command -v uv)
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
PYTEST := "$(BIN)/python" -m pytest -n logical --maxprocesses 8 --dist loadgroup $(PYTEST_ARGS)

.PHONY: env demo test test-unit test-cuda lint bench portability accuracy weights fine-tune volumetric-weights nir-weights \
	thesis-scenes thesis-weights thesis-tables

env: $(READY)

$(READY): .python-version environment.yml requirements-dev.txt requirements-ros.txt setup.py
ifdef CONDA
	@echo "Building .venv with ROS 2 and Gazebo (several GB, a few minutes)"
	cmp -s environment.yml .venv/environment.yml || { rm -rf .venv \
		&& "$(CONDA)" env create -q -y -p "$(CURDIR)/.venv" -f environment.yml \
		&& cp environment.yml .venv/; }
	"$(BIN)/python" -m pip install -q -r requirements-ros.txt
else
	@echo "No conda tool is on PATH: building .venv with pip, for the embedded renderer"
	@if test -x "$(BIN)/python$(PYTHON_VERSION)"; then :; \
	elif "$(PYTHON)" -c "" 2>/dev/null; then "$(PYTHON)" -m venv --clear .venv; \
	elif test -n "$(UV)"; then "$(UV)" venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	else echo "$(PYTHON) is not on PATH. Install Python $(PYTHON_VERSION), or install uv" \
		"(pipx install uv), which downloads it. Then run make again." >&2; exit 1; fi
endif
	"$(BIN)/python" -m pip install -q -r requirements-dev.txt -e ".[cluster,export,gazebo,geo,hub,onnx,train]"
	touch $@

demo: env
	"$(BIN)/deep-forest" demo

# TESTS selects the test directories; CI runs all of them.
TESTS ?= test/unit test/integration
test: lint
	$(PYTEST) $(TESTS)

test-unit: env
	$(PYTEST) test/unit

# The tests that compare a GPU with the CPU. `make test` simulates the device instead.
test-cuda: env
	"$(BIN)/python" -m pytest --cuda test/slow/test_cuda*.py test/unit/infer/test_device_arrays.py \
		test/unit/infer/reconstruction/test_volume_fit.py

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: env
	failed=0; for name in refocus generate infer real_survey first_run peer cluster large_survey \
		inputs train onboard interfaces gpu; do \
		"$(BIN)/python" bench/$$name.py || failed=1; done; \
		exit $$failed

# The inference-only install as on a Jetson: Python 3.12, NumPy 1 and a torch that is not pip's.
JETSON := $(CURDIR)/build/jetson
portability:
	test -d "$(JETSON)" || "$(CONDA)" create -q -y -p "$(JETSON)" -c conda-forge python=3.12 pip "numpy<2" pytorch-cpu=2.5
	"$(JETSON)/bin/python" -m pip install -q . "numpy<2"
	cd "$(JETSON)" && bin/python -c "import torch; assert torch.__version__.startswith('2.5')" && bin/deep-forest demo
	"$(JETSON)/bin/python" bench/wheels.py

# The table in docs/model.md. It needs Gazebo and ../shared/data.
accuracy: env
	"$(BIN)/python" bench/accuracy.py training/accuracy

# Retrains the shipped weights from scratch. It needs no Gazebo, and resumes after an interruption.
weights: env
	"$(BIN)/deep-forest" train -o training --steps 15000 --seeds 1-120 --validate
	cp training/weights.safetensors deep_forest_infer/weights/unet.safetensors

# Continues from the shipped weights for MINUTES, on scenes that it generates meanwhile. It resumes
# after an interruption. Use BATCH=1 without a GPU. SCANS is a directory of lidar scans to train on.
MINUTES ?= 30
BATCH ?= 16
SEEDS ?= 2001-2999
fine-tune: env
	"$(BIN)/deep-forest" train -o training/fine_tune --initial-weights unet --minutes $(MINUTES) \
		--seeds $(SEEDS) --batch $(BATCH) $(if $(SCANS),--scans "$(SCANS)")

# Retrains the refiner on the shipped `unet`. Run it whenever that changes. SCANS is as above.
# The second stage adds three leaf-off `thesis` stands.
VOLUMETRIC_SEEDS ?= 4001,4004,4006,4009,4011,4014,4015,4022,4028,4029,4030,4032,4033,4034,4036,4039,4041,4043,4046,4052,4063,4082,4086,4112
volumetric-weights: env
	"$(BIN)/deep-forest" train --model volumetric -o training/volumetric --steps 6000 \
		--seeds $(VOLUMETRIC_SEEDS) $(if $(SCANS),--scans "$(SCANS)")
	"$(BIN)/deep-forest" train --model volumetric -o training/volumetric_2 --steps 1500 \
		--initial-weights training/volumetric/weights.safetensors --learning-rate 0.001 \
		--seeds $(VOLUMETRIC_SEEDS),4021,4025,4049 $(if $(SCANS),--scans "$(SCANS)")
	cp training/volumetric_2/weights.safetensors deep_forest_infer/weights/volumetric.safetensors

# NAIP is the `images` directory of github.com/jonathanventura/urban-tree-detection-data.
nir-weights: env
	"$(BIN)/deep-forest" train --model nir "$(or $(NAIP),$(error set NAIP to the directory of tiles))" \
		-o training/nir --steps 4000 --seeds 1-60 --hold-out riverside chico eureka
	cp training/nir/weights.safetensors deep_forest_infer/weights/nir/nir.safetensors

# Stands of every density, then twenty more closed ones, where the lower crowns are hardest to see.
TRAINING_SEEDS := 1-20,26,28,30,32,42,44,46,48,58,60,62,64,74,76,78,80,90,92,94,96
THESIS := training/thesis
LAYERS := 200,300,400
COMMAND := cd $(THESIS) && "$(BIN)/deep-forest"
SHIPPED := $(CURDIR)/deep_forest_infer/weights
# Arguments: the model name, the step count and additional options.
train-thesis = $(COMMAND) train scenes --validate validation -o $(1) --model $(1) --steps $(2) $(3)
ship-thesis = $(train-thesis) && cp $(1)/weights.safetensors "$(SHIPPED)/$(1).safetensors"

thesis-scenes: env
	mkdir -p $(THESIS)
	$(COMMAND) generate -o scenes --seeds $(TRAINING_SEEDS) --reflectance
	$(COMMAND) generate -o validation --seeds 202,204,205 --reflectance

# Retrains the thesis networks from scratch. It needs no Gazebo, and resumes after an interruption.
thesis-weights: thesis-scenes
	$(call ship-thesis,v1,3200)
	$(call ship-thesis,v2,1500)
	$(call ship-thesis,v3b,3600)
	$(call ship-thesis,v3,900,--initial-weights v3b)

METHODS := $(patsubst %,--model %,v1 v2 v3 v3b unet) --depth true --frustum

# The figures in docs/thesis.md, for the shipped weights. v4 is not shipped, so it is trained here.
thesis-tables: thesis-scenes
	$(COMMAND) generate -o test --seeds 201,301-303 --reflectance --renderer gazebo \
		--slabs-from geometry
	$(COMMAND) evaluate test/scene_0201 $(METHODS) --colmap -o first_test
	$(COMMAND) evaluate test/scene_030? $(METHODS) -o second_test
	cp $(THESIS)/second_test/scores*.csv "$(SHIPPED)"
	$(call train-thesis,v4,400,--layers $(LAYERS))
	$(COMMAND) evaluate test/scene_0201 --model v4/weights.safetensors --model v1 --model v3b -o layers
	$(COMMAND) search scenes --validate validation -o search --trials 7 --crops 180
