"""Real clients with their default settings, against granite-4.0-350m on the loopback address.

They run in a venv of their own, since they pin other versions of what we use.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import talkers
import torch
import transformers
from helpers import ROOT

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
VENV = Path(os.environ.get("INTELGEMM_CLIENTS_VENV") or ROOT / ".venv-clients")
PACKAGES = "openai-agents pydantic-ai-slim[openai] anthropic lm-eval[api] guidellm transformers torch==2.13.0"
MODEL = "ibm-granite/granite-4.0-350m"
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
NO_TELEMETRY |= {"OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
QUESTIONS = {
    "The largest planet that circles the sun is": ["Jupiter, a giant of gas", "Mars, a ball of rock"],
    "When water is cooled far enough, it turns into": ["solid ice", "thick smoke"],
    "To find the area of a rectangle, you": ["multiply its width by its height", "count its corners"],
    "In Python, the length of a list is given by": ["the function len", "the keyword while"],
}


@pytest.fixture(scope="module")
def address():
    if not (VENV / "bin/guidellm").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([VENV / "bin/pip", "install", "--quiet", *PACKAGES.split()], check=True)
    transformers.AutoTokenizer.from_pretrained(MODEL)  # which the clients then find offline
    with talkers.serving(MODEL) as (_, found):
        yield found


@pytest.fixture
def run(address, tmp_path):
    variables = {"OPENAI_BASE_URL": f"{address}/v1", "ANTHROPIC_BASE_URL": address}
    variables |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none", "HF_DATASETS_CACHE": str(tmp_path)}

    def output_of(program, *arguments):
        line = [VENV / "bin" / program, *arguments]
        environment = os.environ | NO_TELEMETRY | variables
        done = subprocess.run(
            line, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return output_of


@pytest.mark.parametrize("client", ["openai-agents", "openai-agents-streamed", "pydantic-ai", "anthropic"])
def test_an_agent_uses_a_tool(run, client):
    result = json.loads(run("python", HERE / "weather.py", client))
    assert (result["asked"], "17" in str(result["answer"])) == (["Paris"], True), result


def likelihoods_by_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for question, choices in QUESTIONS.items():
        start = len(tokenizer.encode(question))
        for choice in choices:
            tokens = tokenizer.encode(f"{question} {choice}")
            with torch.no_grad():
                scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            yield float(scores[range(start - 1, len(tokens) - 1), tokens[start:]].sum())


def test_lm_eval_scores_as_transformers_does(run, address, tmp_path):
    lines = [
        json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": "questions.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": 0}
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    model = "--model=local-completions", f"--model_args=model={MODEL},base_url={address}/v1/completions"
    run("lm_eval", *model, "--include_path=.", "--tasks=facts", "--log_samples", "--output_path=out")
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    got = [
        float(each[0])
        for line in samples.read_text().splitlines()
        for each in json.loads(line)["filtered_resps"]
    ]
    wanted = list(likelihoods_by_transformers())
    print(f"The largest difference is {max(abs(a / b - 1) for a, b in zip(got, wanted, strict=True)):.2%}.")
    assert got == pytest.approx(wanted, rel=0.02)


def test_guidellm_finishes_a_run(run, address, tmp_path):
    flags = {
        "backend": f"openai_http,target={address}",
        "profile": "synchronous",
        "constraint": "max_requests,count=4",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": "json,path=run.json",
    }
    run("guidellm", "run", *(f"--{flag}=kind={value}" for flag, value in flags.items()))
    (benchmark,) = json.loads((tmp_path / "run.json").read_text())["benchmarks"]
    assert benchmark["metrics"]["request_totals"]["successful"] == 4
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 16
