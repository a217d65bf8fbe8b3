"""Expands the text of a matrix into cells, without the command line or a package index."""

import textwrap

from dlc_matrix.errors import HostError
from dlc_matrix.matrix.expansion import expand
from dlc_matrix.matrix.parser import parse_matrix
from dlc_matrix.matrix.product import list_combinations


def expanded(text, **chosen):
    """`chosen` maps a package to the release that its inexact version, such as "latest", resolves to."""

    def choose(cell, name):
        if name not in chosen:
            raise HostError("no-index", f"asked for {name}")
        return chosen[name]

    matrix = parse_matrix("matrix.toml", text if isinstance(text, bytes) else textwrap.dedent(text).lstrip().encode())
    return expand(matrix, list_combinations(matrix, choose), choose)


def cells(text, **chosen):
    return expanded(text, **chosen).cells


def only_cell(text):
    [cell] = cells(f"[[matrix]]\n{text}")
    return cell
