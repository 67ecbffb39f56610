"""List the models, with the IoU of the shipped ones on the Gazebo scenes 301 to 303."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, because `deep-forest models` takes no arguments."""


def execute_command(arguments: argparse.Namespace) -> None:
    """Print the table of models."""
    from deep_forest_infer.report.model_table import format_model_table

    print(format_model_table())
