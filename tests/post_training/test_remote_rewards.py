"""Addresses, Lambdas and judges, against servers that are slow, flaky and wrong."""

import json
import threading
import time

import pytest
from support.post_training import BATCH, SAMPLES, grpo, prompts
from support.programs import write_json_lines
from support.reference import assert_same_bits
from support.reward_servers import AWS_KEYS, assert_botocore_agrees, reward_server

ARN = "arn:aws:lambda:eu-west-1:123456789012:function:SageMaker-grader:$LATEST"
MODEL = "openai.gpt-oss-120b-1:0"
RECORDS = [record | {"answer": "seven"} for record in prompts()]
ONCE = ["trainer.max_steps=1", "run.max_restarts=0"]


def score(text):
    return sum(text.encode()) % 3


def well(request):
    return {"id": request.json["id"], "reward": score(request.json["completion"])}


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_slow_and_flaky_server_gives_the_run_of_a_sound_command(braise):
    def badly(request):
        trouble = request.json["id"] % 8 if request.attempt == 1 else None
        if trouble == 0:
            time.sleep(2)
            return {"reward": 99}
        faults = {
            1: (500, "down"),
            2: (429, "later"),
            3: None,
            4: "<html>",
            5: {"id": -1, "reward": 99},
            6: {"reward": None},
            7: '{"reward": NaN}',
        }
        return faults.get(trouble, well(request))

    sound = grpo(braise, "sound", "trainer.max_steps=2").train()
    with reward_server(badly) as (url, requests):
        run = grpo(
            braise, "run", "trainer.max_steps=2", reward=f"{{url: '{url}'}}", reward_timeout_seconds=1
        ).train()
    assert len(requests) >= 2 * 2 * BATCH * SAMPLES
    assert run.series("failed_rewards") == [0, 0]
    assert_same_bits(run.state("weight"), sound.state("weight"))


def test_requests_go_out_together(braise):
    together = threading.Barrier(BATCH * SAMPLES, timeout=60)

    def once_all_have_come(request):
        together.wait()
        return well(request)

    with reward_server(once_all_have_come) as (url, _):
        assert grpo(braise, "run", *ONCE, reward=f"{{url: '{url}'}}", reward_retries=0).train().series(
            "failed_rewards"
        ) == [0]


def test_an_answer_that_is_never_scored_is_left_out_up_to_a_limit(braise):
    with reward_server(lambda request: (400, "filtered") if request.json["id"] == 5 else {"reward": 1}) as (
        url,
        requests,
    ):
        reward = f"{{url: '{url}'}}"
        run = grpo(braise, "run", *ONCE, reward=reward, max_failed_rewards=0.1).train()
        assert len(requests) == BATCH * SAMPLES
        strict = grpo(braise, "strict", *ONCE, reward=reward).train(status=1)
    assert [run.metrics[0][field] for field in ("reward", "failed_rewards", "grad_norm")] == [1, 1, 0]
    assert "leaving out 1 answer" in run.result.stderr
    assert "HTTP 400 `filtered`" in strict.result.stderr
    assert "model.objective.max_failed_rewards" in strict.result.stderr


def test_an_outage_ends_the_run_with_its_steps_saved_and_its_token_hidden(braise):
    def until_step_three(request):
        return (
            well(request)
            if request.json["id"] < 2 * BATCH * SAMPLES
            else (503, request.headers["Authorization"])
        )

    token = {"env": {"GRADER_TOKEN": "hunter2hunter2"}}
    rarely = [
        "trainer.max_steps=3",
        "run.max_restarts=0",
        "exp_manager.checkpoint_callback_params.every_n_train_steps=100",
    ]
    with reward_server(until_step_three) as (url, requests):
        run = grpo(
            braise, "run", *rarely, reward=f"{{url: '{url}', bearer_from: GRADER_TOKEN}}", reward_retries=1
        )
        message = run.train(status=1, **token).result.stderr
    assert requests[0].headers["Authorization"] == "Bearer hunter2hunter2"
    assert max(request.attempt for request in requests) == 2
    assert "HTTP 503 `Bearer ********` (2 attempts in all)" in message
    assert list(run.checkpoints) == [2]
    assert b"hunter2" not in written(run.folder)
    with reward_server(well) as (moved, _):
        assert run.train(
            f"model.objective.reward={{url: '{moved}'}}",
            "++model.objective.reward.bearer_from=GRADER_TOKEN",
            **token,
        ).series("step") == [1, 2, 3]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_lambda_gets_upstreams_event(braise, wrapped):
    def handler(request):
        if request.attempt == 1 and request.json[0]["id"] == "3":
            return {"errorMessage": "timed out", "errorType": "Sandbox.Timedout"}
        results = [
            {"id": sample["id"], "aggregate_reward_score": score(sample["messages"][-1]["content"])}
            for sample in request.json
        ]
        return {"statusCode": 200, "body": json.dumps(results)} if wrapped else results

    # Credentials come from the SDK's own search, or from the recipe's variables.
    keys = [f"++env_vars.{name}='{value}'" for name, value in AWS_KEYS.items()] if wrapped else []
    sound = grpo(braise, "sound", *ONCE, records=RECORDS).train()
    with reward_server(handler) as (url, requests):
        run = grpo(braise, "run", *ONCE, *keys, records=RECORDS, reward=f"{{lambda_arn: '{ARN}'}}")
        run.train(env={"AWS_ENDPOINT_URL": url, **({} if wrapped else AWS_KEYS)})
    assert_same_bits(run.state("weight"), sound.state("weight"))
    assert AWS_KEYS["AWS_SECRET_ACCESS_KEY"].encode() not in written(run.folder)
    [sample] = requests[0].json
    answered = [*RECORDS[sample["number"]]["prompt"], {"role": "assistant", "content": sample["response"]}]
    assert sample["messages"] == sample["prompt"] == answered
    assert (
        sample["reference_answer"]
        == sample["reward_model"]["ground_truth"]
        == sample["extra_info"]["reference_answer"]["text"]
        == "seven"
    )
    assert_botocore_agrees(
        requests[0], "lambda", "Invoke", {"FunctionName": ARN, "Payload": requests[0].body}, "eu-west-1"
    )


def test_a_judge_on_bedrock(braise):
    def converse(request):
        if request.attempt == 1:
            return 429, {"message": "Too many requests"}
        blocks = [
            {"reasoningContent": {"reasoningText": {"text": '{"score": 0}'}}},
            {"text": 'Fair.\n```json\n{"score": 0.25}\n```'},
        ]
        return {"output": {"message": {"role": "assistant", "content": blocks}}, "stopReason": "end_turn"}

    with reward_server(converse) as (url, requests):
        run = grpo(braise, "run", *ONCE, records=RECORDS, reward=f"{{judge: 'bedrock/{MODEL}'}}")
        run.train(
            env={
                "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url,
                "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
                "AWS_REGION": "us-west-2",
                **AWS_KEYS,
            }
        )
    assert run.series("reward") == [0.25]
    assert 'A right answer: "seven"' in requests[0].json["messages"][0]["content"][0]["text"]
    assert_botocore_agrees(
        requests[0], "bedrock-runtime", "Converse", {"modelId": MODEL, **requests[0].json}, "us-west-2"
    )


@pytest.mark.parametrize(
    ("text", "finish", "outcome"),
    [
        (" 7 ", "stop", 7),
        ('<think>{"score": 1}</think>It says {"score": 10}, but {"why": "no", "score": "2.5"}', "stop", 2.5),
        ('{"score": 11}', "stop", "a number from 1 to 10"),
        ("I would give it 7.", "stop", "a number from 1 to 10"),
        (None, "stop", "a number from 1 to 10"),
        ('Perhaps {"score": 3}, but', "length", "it was cut off"),
    ],
)
def test_a_judge_behind_an_openai_style_address(braise, text, finish, outcome):
    records = [{"prompt": "{{ 7 * 7 }}", "rubric": "Be kind"}]
    with reward_server(lambda _: {"choices": [{"message": {"content": text}, "finish_reason": finish}]}) as (
        url,
        requests,
    ):
        form = "{{ record.rubric }}: {{ prompt }} {{ response }}"
        judge = f"{{model: big, url: '{url}/v1/', range: [1, 10], prompt: '{form}'}}"
        run = grpo(braise, "run", *ONCE, records=records, reward=f"{{judge: {judge}}}", reward_retries=0)
        run.train(status=1 if isinstance(outcome, str) else 0, env={"OPENAI_API_KEY": "not-for-this-server"})
    assert outcome in run.result.stderr if isinstance(outcome, str) else run.series("reward") == [outcome]
    assert (requests[0].path, requests[0].json["model"]) == ("/v1/chat/completions", "big")
    assert requests[0].json["messages"][0]["content"].startswith("Be kind: {{ 7 * 7 }} ")
    assert "Authorization" not in requests[0].headers


def test_eval_takes_an_address_and_fails_on_any_missing_reward(braise):
    words = [
        "eval",
        "base",
        "--data",
        write_json_lines(braise.folder / "data.jsonl", RECORDS[:3]),
        "--max-new-tokens",
        2,
        "--reward",
    ]
    with reward_server(lambda request: {"reward": request.json["record"]["number"]}) as (url, _):
        assert braise.json(*words, url)["reward"] == 1
    with reward_server(lambda request: (404, "gone") if request.json["id"] == 1 else {"reward": 1}) as (
        url,
        _,
    ):
        assert "HTTP 404" in braise(*words, url, status=1).stderr
