"""Every file of HyperPod recipes v1.5 and v2 is read, planned and rendered, or refused with the reason."""

import json

import pytest
import yaml
from support.clusters.kubernetes import container_of, read_manifests
from support.programs import write_json_lines
from support.upstream_v2 import missing_family, recipe_file, recipe_files, save_stand_in

CLUSTERS = {
    "slurm": [],
    "k8s": ["container=image", "cluster.persistent_volume_claims=[{claimName:fsx,mountPath:/data}]"],
    "sm_jobs": ["container=image", "cluster.sm_jobs_config.output_path=s3://bucket/out"],
}
SFT = "llmft_qwen3_4b_seq4k_gpu_sft_lora"
GRPO = "verl-grpo-rlvr-qwen-3-8b-fft"
ON_FOUR = "llmft_deepseek_r1_distilled_qwen_32b_seq4k_gpu_dpo"
JUDGED = "verl-grpo-rlaif-qwen-3-8b-lora"
ARGUMENTS = "training_config.training_args"
ACTOR = "training_config.actor_rollout_ref.actor"


def inputs(braise, path):
    base = save_stand_in(braise.folder / "base", path)
    rows = write_json_lines(braise.folder / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    return [f"model.hf_model_name_or_path={base}", f"model.data.train_dir={rows}"]


def gpus_asked_for(job):
    nodes = job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"]
    return nodes, int(container_of(job)["resources"]["limits"]["nvidia.com/gpu"])


def gpus_written(path):
    written = yaml.load(path.read_text(), yaml.CSafeLoader)
    trainer = written["trainer"]
    return trainer["num_nodes"], trainer.get("devices") or written["training_config"]["trainer"][
        "n_gpus_per_node"
    ]


@pytest.mark.parametrize("pattern", ["hf_*.yaml", "llmft_*.yaml", "verl-*.yaml"])
def test_every_file_plans_and_renders(braise, test_data, pattern):
    braise.env["PATH"] = str(braise.folder)
    paths = recipe_files(test_data, pattern)
    assert len(paths) > 20
    for index, path in enumerate(paths):
        words = [path, *inputs(braise, path)]
        if family := missing_family(path):
            [line] = braise.refuses("plan", *words).splitlines()
            assert family in line or "llama_v4" in line, path
            continue
        assert braise.json("plan", *words)["fits"], path
        words[-1] = "model.data.train_dir=/data/train"
        for cluster, settings in CLUSTERS.items():
            launch = ["run", *words, f"cluster={cluster}", *settings, f"run.name=run{index}", "--dry-run"]
            files = braise.json(*launch)["files"]
            assert files, (path, cluster)
            if cluster == "k8s":
                assert gpus_asked_for(read_manifests(files)["PyTorchJob"]) == gpus_written(path), path


def test_the_native_form_of_every_file_has_its_plan(braise, test_data):
    for path in recipe_files(test_data, "hf_*.yaml", "llmft_*.yaml", "verl-*.yaml")[::4]:
        if missing_family(path):
            continue
        words = [path, *inputs(braise, path)]
        text = braise("config", "--native", *words).stdout
        assert len(text.splitlines()) < 70 and "training_config" not in text, path
        (braise.folder / "native.yaml").write_text(text)
        on_p5 = ["cluster=slurm", "instance_type=p5.48xlarge"]
        # The assumptions may name keys, in each recipe's own words.
        plans = [
            braise.json("plan", *each, *on_p5) | {"assumptions": None} for each in (["native.yaml"], words)
        ]
        assert plans[0] == plans[1], path


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("mtrl-gpt-oss-20b-lora", "multi-turn RL"),
        ("checkpointless_llama3_70b_lora", "NeMo script"),
        ({"run": {"model_type": "amazon.nova-lite-v1:0:300k"}, "training_config": {}}, "weights are closed"),
        ({"run": {"name": "eval"}, "evaluation": {"task": "mmlu"}}, "managed evaluations"),
        ({"run": {"name": "judged"}, "llm_as_judge": {"metrics": ""}}, "managed evaluations"),
    ],
)
def test_what_only_aws_can_run_is_refused_in_a_line(braise, test_data, recipe, reason):
    path = braise.folder / "closed.yaml"
    path.write_text(
        json.dumps(recipe) if isinstance(recipe, dict) else recipe_file(test_data, recipe).read_text()
    )
    [line] = braise.refuses("run", path).splitlines()
    assert reason in line


@pytest.mark.parametrize(
    ("recipe", "override", "said"),
    [
        (SFT, f"{ARGUMENTS}.learning_rat=1", f"did you mean {ARGUMENTS}.learning_rate?"),
        (SFT, f"{ARGUMENTS}.pretrain_mode=true", f"set {ARGUMENTS}.pretrain_mode=false"),
        (SFT, f"{ARGUMENTS}.max_epochs=0", f"{ARGUMENTS}.max_epochs is 0"),
        (SFT, "training_config.datasets.preprocessor_cfgs=[{type:Mine}]", '"Mine"'),
        (
            SFT,
            "training_config.datasets.preprocessor_cfgs.1.ignore_prompt_labels=false",
            "ignore_prompt_labels",
        ),
        (SFT, "training_config.model_config.peft_config.target_modules=.*nothing", "leaves no module"),
        (
            SFT,
            "training_config.mlflow.tracking_uri=arn:aws:sagemaker:x",
            "training_config.mlflow.tracking_uri",
        ),
        (GRPO, f"{ACTOR}.ppo_mini_batch_size=48", "does not divide training_config.data.train_batch_size"),
        (GRPO, f"{ACTOR}.entropy_coeff=0.1", "entropy_coeff=0"),
        (GRPO, f"{ACTOR}.strategy=megatron", "Megatron"),
        (GRPO, "training_config.algorithm.adv_estimator=gae", "no critic"),
        (GRPO, "training_config.reward_model.enable=true", "reward_model.enable=false"),
        (GRPO, "training_config.custom_reward_function.name=prime_code", "runs no code that a model wrote"),
        (
            GRPO,
            "training_config.custom_reward_function.lambda_arn=mine",
            "custom_reward_function.lambda_arn needs",
        ),
        (GRPO, "training_config.optim.clip_grad=2", "is for SFT and DPO"),
        (
            JUDGED,
            "training_config.reward_model.reward_kwargs.kwargs.sampling_params.temperature=1",
            "temperature",
        ),
    ],
)
def test_a_refusal_is_in_the_files_own_keys(braise, test_data, recipe, override, said):
    path = recipe_file(test_data, recipe)
    [line] = braise.refuses("plan", path, *inputs(braise, path), override).splitlines()
    assert said in line


def native(braise, test_data, recipe, *overrides):
    path = recipe_file(test_data, recipe)
    return braise.json("config", "--native", path, *inputs(braise, path), *overrides)


def test_the_native_form_keeps_what_bears_on_data_that_is_yet_to_be_named(braise, test_data):
    path = recipe_file(test_data, GRPO)
    model, data = inputs(braise, path)
    with_data = braise.json("config", "--native", path, model, data)
    assert with_data["model"]["data"].pop("train_dir") and with_data["model"]["data"]["held_out_share"] == 0.1
    assert braise.json("config", "--native", path, model) == with_data
    result = braise("config", "--native", path, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(braise.folder)})
    assert "cannot be read here" in result.stderr and "Qwen/Qwen3-8B" in result.stdout


def test_the_native_forms_devices_follow_the_hardware_as_the_files_do(braise, test_data):
    (braise.folder / "native.yaml").write_text(json.dumps(native(braise, test_data, SFT)))
    for hardware, ranks in [("trainer.accelerator=cpu", 1), ("instance_type=g5.12xlarge", 4)]:
        assert braise.json("plan", "native.yaml", hardware)["world_size"] == ranks


def test_an_override_counts_where_verls_files_say_a_thing_twice(braise, test_data):
    words = ["data.max_response_length=8", "trainer.nnodes=2", "trainer.n_gpus_per_node=4"]
    found = native(
        braise, test_data, GRPO, "+model.model_type=verl", *(f"training_config.{word}" for word in words)
    )
    assert (
        found["trainer"]["num_nodes"],
        found["trainer"]["devices"],
        found["model"]["objective"]["max_new_tokens"],
    ) == (2, 4, 8)


@pytest.mark.parametrize(
    ("key_map", "columns"),
    [
        ("{good:chosen,bad:rejected}", {"chosen": "good", "rejected": "bad"}),
        ("{chosen:good,rejected:bad}", {"chosen": "good", "rejected": "bad"}),
        ("{pst_completion:chosen,neg_completion:rejected}", None),
    ],
)
def test_a_key_map_names_the_sides(braise, test_data, key_map, columns):
    steps = "training_config.datasets.preprocessor_cfgs=[{type:TrainingPOSampleConverter,key_map:%s}]"
    assert native(braise, test_data, ON_FOUR, steps % key_map)["model"]["data"].get("columns") == columns
    path = recipe_file(test_data, ON_FOUR)
    assert "key_map" in braise.refuses("plan", path, *inputs(braise, path), steps % "{good:best}")


def test_experts_are_adapted_only_if_they_are_named(braise, test_data):
    def trained(*overrides):
        path = recipe_file(test_data, "verl-grpo-rlvr-gpt-oss-20b-fft")
        rank = "training_config.actor_rollout_ref.model.lora_rank=2"
        return braise.json("plan", path, *inputs(braise, path), rank, *overrides)["trainable_parameters"]

    attention = 3 * 2 * ((72 + 60) + 2 * (72 + 20) + (60 + 72))
    stacks = "training_config.actor_rollout_ref.model.target_parameters="
    assert trained(f"{stacks}null") == attention
    assert trained(f"{stacks}[mlp.experts.down_proj]") == attention + 3 * 6 * 2 * (22 + 72)


def test_the_judge_has_the_users_template_or_says_that_it_lacks_aws(braise, test_data):
    path = recipe_file(test_data, JUDGED)
    assert "only AWS's image has" in braise("plan", path, *inputs(braise, path)).stderr
    key = "training_config.reward_model.reward_kwargs.kwargs.llmj_prompt_template_path"
    for name, asked in [
        ("/opt/ml/code/verl/summarize", "a summary"),
        ("faithfulness", "supported by the sources"),
    ]:
        judge = native(braise, test_data, JUDGED, f"{key}={name}.jinja")["model"]["objective"]["reward"][
            "judge"
        ]
        assert asked in judge["prompt"]
    assert "other.jinja" in braise.refuses(
        "run", path, *inputs(braise, path), "trainer.devices=1", f"{key}=/opt/ml/code/other.jinja"
    )
    (braise.folder / "mine.jinja").write_bytes("\ufeffIs ${x} {{ model_output }} kind?\r\n".encode())
    mine = f"{key}=mine.jinja"
    judge = native(braise, test_data, JUDGED, mine)["model"]["objective"]["reward"]["judge"]
    assert (judge["model"], judge["prompt"]) == (
        "bedrock/deepseek.v3-v1:0",
        "Is ${x} {{ model_output }} kind?\n",
    )
    (braise.folder / "mine.jinja").write_text("")
    assert "which is empty" in braise.refuses("plan", path, *inputs(braise, path), mine)


def test_an_elastic_recipe_has_one_batch_and_rate_on_a_range_of_nodes(braise, test_data):
    path = recipe_file(test_data, SFT)
    elastic = ["elastic_policy.is_elastic=true", "elastic_policy.min_nodes=2", "cluster=slurm"]
    model = native(braise, test_data, SFT, *elastic)["model"]
    assert (model["global_batch_size"], model["optim"]["lr"]) == (128, 4e-4)
    assert (
        native(braise, test_data, SFT, *elastic, f"{ARGUMENTS}.learning_rate=0.5")["model"]["optim"]["lr"]
        == 0.5
    )
    words = [path, inputs(braise, path)[0], "model.data.train_dir=/data", *elastic]
    files = braise.json("run", *words, "--dry-run")["files"]
    assert any("--nodes=2-16" in (braise.folder / name).read_text() for name in files)
    uneven = f"scale_config.4.{ARGUMENTS}.learning_rate=0.1"
    assert "scale_config.4 trains otherwise" in braise.refuses("plan", *words, uneven)


@pytest.mark.parametrize("cluster", list(CLUSTERS))
def test_the_words_of_a_launcher_script(braise, test_data, cluster):
    """With upstream's own root and cluster files."""
    base = save_stand_in(braise.folder / "base", recipe_file(test_data, SFT))
    words = [
        *("--config-path", test_data / "hyperpod-recipes-v2", f"recipes=fine-tuning/qwen/{SFT}"),
        *(
            f"base_results_dir={braise.folder}/results",
            "recipes.run.name=mine",
            "recipes.trainer.num_nodes=2",
        ),
        *(
            "recipes.run.hf_access_token=hf_0123456789abcdefghijklmnop",
            "recipes.training_config.datasets.train_data.name=mine",
        ),
        "recipes.training_config.datasets.train_data.file_path=/data/train.jsonl",
        f"recipes.training_config.model_config.model_name_or_path={base}",
        f"recipes.{ARGUMENTS}.training_dir=/data/experiment" if cluster == "k8s" else "debug=false",
        *("git.use_default=false", "git.entry_module=amzn_awsllm_fine_tuning.train_hp", "dry_run=true"),
        "git.entry_script=/app/src/train_hp.py",
        *(f"cluster={cluster}", f"cluster_type={cluster}", *CLUSTERS[cluster]),
    ]
    braise.env["PATH"] = str(braise.folder)
    text = "".join((braise.folder / name).read_text() for name in braise.json("run", *words)["files"])
    assert "/data/train.jsonl" in text and "hf_0123456789" not in text
    assert ("/data/experiment" in text) == (cluster == "k8s")
    assert "hf_0123456789" not in "".join(
        vars(braise("config", "--native", *words))[name] for name in ("stdout", "stderr")
    )


@pytest.mark.parametrize("naming", ["run.name=mine", "+run.name=mine"])
def test_the_words_of_a_verl_script_whose_optional_variables_are_unset(braise, test_data, naming):
    base = save_stand_in(braise.folder / "base", recipe_file(test_data, GRPO))
    keys = [
        *("trainer.default_local_dir=/data/out", "data.train_files=/data/train.parquet", "data.val_files="),
        *(
            f"actor_rollout_ref.model.path={base}",
            "critic.model.path=",
            f"critic.model.tokenizer_path={base}",
        ),
        *("reward_model.model.path=", f"reward_model.model.input_tokenizer={base}"),
    ]
    result = braise(
        *(
            "run",
            "--dry-run",
            "--config-path",
            test_data / "hyperpod-recipes-v2",
            f"recipes=fine-tuning/qwen/{GRPO}",
        ),
        *(f"base_results_dir={braise.folder}/results", naming, "cluster=k8s", "cluster_type=k8s"),
        *("cluster.namespace=", "container=image", "recipes.ray_cluster.worker_nodes.replicas=3"),
        *(f"++recipes.training_config.{word}" for word in keys),
        env={"PATH": str(braise.folder)},
    )
    manifest = (braise.folder / result.stdout.splitlines()[0]).read_text()
    assert 'name: "mine"\n' in manifest and "replicas: 3\n" in manifest
    for own in ("trainer.default_local_dir is /data/out", "data.train_files needs /data/train.parquet"):
        assert f"warning: training_config.{own}" in result.stderr
    assert "exp_manager.exp_dir" not in result.stderr and "model.data" not in result.stderr


def test_a_file_runs_on_each_instance_that_it_lists(braise, test_data):
    def plan(recipe, instance, *overrides, **options):
        words = [recipe_file(test_data, recipe), "model.hf_model_name_or_path=large", "cluster=slurm"]
        return words, braise("plan", *words, f"instance_type={instance}", *overrides, "--json", **options)

    # The shape of Qwen3-32B.
    sizes = {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600, "vocab_size": 151936}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    (braise.folder / "large").mkdir()
    (braise.folder / "large" / "config.json").write_text(json.dumps({"model_type": "qwen3"} | sizes | heads))
    for recipe in ("llmft_qwen3_32b_seq4k_gpu_sft_fft", "verl-sft-qwen-3-32b-fft"):
        words, result = plan(recipe, "ml.p5.48xlarge")
        found = json.loads(result.stdout)
        assert found["fits"] and found["host_memory_bytes"] > 0 and "stays in host memory" in result.stderr
        files = braise.json("run", *words, "model.data.train_dir=/data", "--dry-run")["files"]
        (frozen,) = (braise.folder / name for name in files if name.endswith("recipe.yaml"))
        assert "offload: true" in frozen.read_text()
        assert not json.loads(plan(recipe, "ml.p5.48xlarge", "model.optim.offload=false")[1].stdout)["fits"]
        assert (
            json.loads(plan(recipe, "ml.p5.48xlarge", "trainer.num_nodes=2")[1].stdout)["host_memory_bytes"]
            == 0
        )
    assert "has 4 GPUs, so the job uses those" in plan(ON_FOUR, "ml.g6e.12xlarge")[1].stderr
    assert "set it to 4" in plan(ON_FOUR, "ml.g6e.12xlarge", "trainer.devices=8", status=2)[1].stderr


def test_the_dpo_keys_of_v1_5(braise, test_data):
    objective = native(braise, test_data, "hf_llama3_8b_seq8k_gpu_dpo", "model.dpo.beta=0.3")["model"][
        "objective"
    ]
    assert objective == {"name": "dpo", "beta": 0.3, "nll_weight": 0}
