"""Search the hyperparameters of the thesis's 3D U-Net. Run the same command again to resume."""

import argparse

from deep_forest_cli.commands.train import add_field_option, parse_dataset_options
from deep_forest_cli.options import add_training_scene_arguments
from deep_forest_infer.training.options import THESIS_3D_MODELS, SearchOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_training_scene_arguments(parser)
    model_names = [model.value for model in THESIS_3D_MODELS]
    add_field_option(parser, SearchOptions, "model", choices=model_names)
    add_field_option(parser, SearchOptions, "trials", type=int)
    add_field_option(parser, SearchOptions, "crops", type=int)


def execute_command(arguments: argparse.Namespace) -> None:
    """Run the search and print the best trials."""
    options = parse_dataset_options(SearchOptions, arguments)

    from deep_forest_cli.simulator_adapter import SimulatorAdapter
    from deep_forest_infer.training.search import search_hyperparameters

    print(search_hyperparameters(options, SimulatorAdapter()))
