"""The runner. It imports Jinja only when it runs."""

from typing import Any

from lora_kit.readers import TemplateRunner


class MeteredRunner(TemplateRunner):
    def run(self, source: str, variables: dict[str, Any]) -> str:
        from lora_kit.builtin.sandbox.metering import run_template

        return run_template(source, variables)
