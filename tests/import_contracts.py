"""A contract for import-linter, whose own look for cycles only among packages."""

import graphlib

from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils


class NoFileCycles(Contract):
    ignore_imports = fields.SetField(subfield=fields.ImportExpressionField())

    def check(self, graph, verbose):
        contract_utils.remove_ignored_imports(graph, self.ignore_imports, contract_utils.AlertLevel.ERROR)
        imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" <- ".join(check.metadata["cycle"]))
