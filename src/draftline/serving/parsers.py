"""Chooses vLLM's parsers for the target's tool calls and reasoning, from what its chat template writes."""

from draftline.data.render import Renderer
from draftline.jobs.job import Job
from draftline.target import files

# The first entry whose markers are all in the template is taken.
TOOL_PARSERS = {
    "qwen3_coder": ("<tool_call>", "<function="),
    "glm45": ("<tool_call>", "<arg_key>"),
    "hermes": ("<tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "llama3_json": ("<|start_header_id|>ipython",),
    "openai": ("<|channel|>",),
}
REASONING_PARSERS = {
    "glm45": ("</think>", "<arg_key>"),
    "qwen3": ("</think>", "enable_thinking"),
    "deepseek_r1": ("</think>",),
    "openai_gptoss": ("<|channel|>",),
}
# These parsers fail unless the vocabulary has each marker as one token. A template may write it as plain text instead.
NEEDED_TOKENS = {
    "mistral": {"[TOOL_CALLS]"},
    "llama3_json": {"<|python_tag|>"},
    "deepseek_r1": {"<think>", "</think>"},
}


def parser_flags(job: Job) -> list[str]:
    """Without a tool parser, vLLM refuses a request whose tool choice is automatic."""
    server, template, vocabulary = job.server, "", set[str]()
    if files.find(job.target.locator, "tokenizer_config.json"):  # `plan` needs only the target's config.json.
        tokenizer = Renderer.of(job.target, job.serving).tokenizer
        template, vocabulary = str(tokenizer.chat_template), {*tokenizer.get_vocab()}

    def choose(given: str | None, parsers: dict[str, tuple[str, ...]]) -> str:
        found = (name for name, markers in parsers.items() if all(marker in template for marker in markers))
        return given or next((name for name in found if NEEDED_TOKENS.get(name, set()) <= vocabulary), "none")

    flags = []
    if (tools := choose(server.tool_call_parser, TOOL_PARSERS)) != "none":
        flags += ["--enable-auto-tool-choice", f"--tool-call-parser={tools}"]
    if (reasoning := choose(server.reasoning_parser, REASONING_PARSERS)) != "none":
        flags.append(f"--reasoning-parser={reasoning}")
    return flags
