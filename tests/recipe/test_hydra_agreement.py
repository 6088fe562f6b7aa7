"""`braise config` against real Hydra."""

import json
import math
import random
import shutil

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import InterpolationResolutionError

RESOLVERS = {
    "multiply": lambda a, b: a * b,
    "divide_ceil": lambda a, b: math.ceil(a / b),
    "divide_floor": lambda a, b: math.floor(a / b),
}
for name, function in RESOLVERS.items():
    OmegaConf.register_new_resolver(name, function, replace=True)


def hydra_config(folder, overrides=(), name="config"):
    with initialize_config_dir(config_dir=str(folder), version_base="1.2"):
        config = compose(name, list(overrides), return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
        # Upstream's launcher makes the recipe visible under a second name.
        if "recipes" in config:
            config.training = config.recipes
    resolved = OmegaConf.to_container(config, resolve=True)
    resolved.pop("training", None)
    return resolved


def typed(value):
    """Text in which 1, 1.0 and true differ, as they do not in Python."""
    return json.dumps(json.loads(json.dumps(value)), sort_keys=True, indent=1)


def assert_agrees(braise, folder, overrides=(), name="config"):
    ours = braise.json("config", "--config-path", folder, "--config-name", name, *overrides)
    assert typed(ours) == typed(hydra_config(folder, overrides, name)), overrides


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def upstream(test_data):
    return test_data / "hyperpod-recipes"


def recipe_names(upstream):
    files = sorted((upstream / "recipes").rglob("*.yaml"))
    return [str(file.relative_to(upstream / "recipes").with_suffix("")) for file in files]


def test_every_upstream_recipe(braise, upstream):
    names = recipe_names(upstream)
    assert len(names) == 47
    for index, name in enumerate(names):
        cluster = ["slurm", "k8s", "sm_jobs"][index % 3]
        overrides = [
            f"recipes={name}",
            f"cluster={cluster}",
            f"cluster_type={cluster}",
            "base_results_dir=out",
        ]
        expected = hydra_config(upstream, overrides)
        result = braise("config", "--config-path", upstream, *overrides, "--json")
        assert typed(json.loads(result.stdout)) == typed(expected), name
        assert result.stderr == "", "the table of keys must know all that upstream's recipes hold"

        # Our own root and cluster files give the same, but for the recipe's name and three defaults.
        if cluster == "slurm":
            expected["cluster"]["job_name_prefix"] = None
        if cluster == "sm_jobs":
            arguments = expected["cluster"]["sm_jobs_config"]["additional_estimator_kwargs"]
            arguments |= {"max_run": None, "enable_remote_debug": False}
        path = upstream / "recipes" / f"{name}.yaml"
        ours = braise("config", path, f"cluster={cluster}", "base_results_dir=out").stdout
        assert typed(yaml.safe_load(ours)) == typed({**expected, "training_config": str(path)}), name


def test_every_recipe_of_v2(braise, test_data):
    folder = test_data / "hyperpod-recipes-v2"
    names = recipe_names(folder)
    assert len(names) > 180
    for name in names:
        assert_agrees(braise, folder, [f"recipes={name}", "base_results_dir=/results"])


def test_every_recipe_of_v1_5(braise, test_data, upstream, tmp_path):
    """They come without a root, so they get that of v1."""
    folder = tmp_path / "collection"
    shutil.copytree(upstream, folder, ignore=shutil.ignore_patterns("recipes"))
    shutil.copytree(test_data / "hyperpod-recipes-v1.5/recipes", folder / "recipes")
    for name in recipe_names(folder):
        assert_agrees(braise, folder, [f"recipes={name}", "base_results_dir=/results"])


def test_custom_script_roots(braise, upstream):
    for name in ["config_slurm", "config_k8s"]:
        assert_agrees(braise, upstream / "custom_script", ["training_cfg.run.nodes=4"], name)


WORDS = [
    *[
        "0",
        "7",
        "-3",
        "+4",
        "1_000",
        "007",
        "1.",
        ".5",
        "-.5e-3",
        "1e3",
        "2E-4",
        "1_0.0_1",
        "1e",
        "1__0",
        "0x10",
    ],
    *[
        "true",
        "FaLsE",
        "null",
        "NULL",
        "None",
        "yes",
        "off",
        "???",
        "a",
        "a b",
        " a ",
        "a-b_c",
        "/x/y.z",
        "a:b",
    ],
    *[
        "s3://b/k*",
        "50%",
        "$x",
        "a@b|c",
        r"a\,b",
        r"\[a\]",
        r"a\ ",
        r"a\\b",
        r"a\b",
        r"x\=1",
        r"\(a\)",
        "1 2",
    ],
    *["'a,b'", '"a=b"', "''", "'1'", "'null'", r"'it\'s'", r'"a\\"', r"'a\\b'", r'"say \"x\""', "'é [1]'"],
    *[
        "${base_results_dir}",
        "x${debug}y",
        "${debug}",
        r"'\${kept}'",
        "${oc.select:nowhere,3}",
        "'${multiply:2,3}'",
    ],
    *["int(3.7)", "float(2)", "str(10)", "bool(0)", "int('12')", "str([1,true])"],
]


def random_value(rng, depth=0):
    kind = rng.random() if depth < 2 else 1
    space = rng.choice(["", " "])
    if kind < 0.15:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return f"[{space}" + f",{space}".join(items) + "]"
    if kind < 0.27:
        keys = rng.sample(["a", "b", "c_d", "e-f"], rng.randrange(3))
        return "{" + f",{space}".join(f"{key}:{space}{random_value(rng, depth + 1)}" for key in keys) + "}"
    return rng.choice(WORDS)


def paths_in(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    )
    for key, child in children:
        yield ".".join(map(str, (*path, key)))
        yield from paths_in(child, (*path, key))


def random_override(rng, paths):
    path = rng.choice(paths)
    action = rng.choice(["", "", "", "++", "++", "+", "~"])
    if action == "~":
        return f"~{path}"
    if action and rng.random() < 0.7:
        path += rng.choice([".fresh", ".fresh.deeper", "_2"])
    return f"{action}{path}={'' if rng.random() < 0.03 else random_value(rng)}"


def embeds_an_unresolved_container(value):
    """OmegaConf puts a list or map into a string with its ${...} left in. Braise resolves them."""
    if isinstance(value, str):
        return "${" in value and ("{'" in value or "[" in value)
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return any(map(embeds_an_unresolved_container, children))


def check_random_overrides(braise, folder, selection, seed, rounds):
    """Where Hydra composes, we give the same. Where it refuses, so do we, but for our stated extensions."""
    rng = random.Random(seed)
    start = hydra_config(folder, selection)
    fixed = ("recipes", "cluster", "debug", "base_results_dir")
    paths = [path for path in paths_in(start) if path not in fixed and "token" not in path]
    agreed = 0
    for _ in range(rounds):
        overrides = [*selection, *(random_override(rng, paths) for _ in range(rng.randint(1, 4)))]
        try:
            expected = hydra_config(folder, overrides)
        except Exception as error:
            deletes = any(word.startswith("~") for word in overrides)
            # Hydra also trips over a broken interpolation that the override is about to replace.
            replaced = isinstance(error.__context__, InterpolationResolutionError)
            if not deletes and not replaced and "Could not override" not in str(error):
                braise.refuses("config", "--config-path", folder, *overrides)
            continue
        if embeds_an_unresolved_container(expected):
            continue
        assert typed(braise.json("config", "--config-path", folder, *overrides)) == typed(expected), overrides
        agreed += 1
    assert agreed > rounds // 3


SMALL_ROOT = {
    "config.yaml": """
debug: false
base_results_dir: out
size: {width: 8, depth: 2, both: "${.width}x${.depth}"}
items: [1, null, {name: first, tags: [a, b]}]
nothing: null
later: ???
label: run-${size.width}
nested: {one: {two: {three: 3}}, empty: {}}
"""
}


@pytest.mark.parametrize("rounds", [50, pytest.param(500, marks=pytest.mark.full)])
def test_random_overrides(braise, tmp_path, rounds):
    check_random_overrides(braise, write_files(tmp_path / "root", SMALL_ROOT), [], rounds, rounds)


@pytest.mark.parametrize("recipes", [3, pytest.param(20, marks=pytest.mark.full)])
def test_random_overrides_of_upstream_recipes(braise, upstream, recipes):
    for seed, name in enumerate(random.Random(0).sample(recipe_names(upstream), recipes)):
        check_random_overrides(braise, upstream, [f"recipes={name}", "cluster=k8s"], seed, 9)


def test_every_word_of_the_override_grammar(braise, tmp_path):
    overrides = [f"+word{index}={word}" for index, word in enumerate(WORDS)]
    overrides += ["~size.both=8x2", "items.2.tags.0=z", "+items.1.k=v", "+nothing.0.k=v", "+later=1"]
    assert_agrees(braise, write_files(tmp_path / "root", SMALL_ROOT), overrides)


def test_yaml_scalars(braise, tmp_path):
    rng = random.Random(0)
    words = [
        "yes",
        "No",
        "ON",
        "y",
        "~",
        "Null",
        "None",
        "tRue",
        "2024-01-02",
        "6-00:00:00",
        "1:30:00",
        "1:30.5",
    ]
    words += [
        "1e-5",
        "2E4",
        ".5e3",
        ".5e+3",
        "-.5",
        "010",
        "09",
        "0x1F",
        "0b11",
        "0o7",
        "1_000",
        "1_.5",
        "+1",
    ]
    words += ["'1'", '"true"', "!!str 1", "!!float 1", r'"\u00e9\t\N\_"', "|\n  a\n  b", ">-\n  a\n  b", "''"]
    words += ["".join(rng.choices("0011789_..eE+-:", k=rng.randint(1, 6))) for _ in range(1500)]
    words = [word for word in words if word != "-" and not word.endswith(":")]
    folder = write_files(
        tmp_path, {"config.yaml": "".join(f"k{i}: {word}\n" for i, word in enumerate(words))}
    )
    expected = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))
    expected = {key: None if value in (math.inf, -math.inf) else value for key, value in expected.items()}
    assert typed(braise.json("config", "--config-path", folder)) == typed(expected)


def test_anchors_and_interpolations(braise, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAISE_TEST_VALUE", "12")
    braise.env["BRAISE_TEST_VALUE"] = "12"
    text = r"""
base: &base {a: 1, b: [2.5, x], c: {d: true}}
other: &other {a: 5, e: null}
merged: {<<: [*base, *other], b: mine}
alias: *base
which: a
whole: ${base.c}
through: ${whole.d}
indexed: ["${base.b[0]}", "${base.b.1}", "${base[c][d]}", "${ base.a }", "${base.${which}}"]
inside: "${base.a} ${base.b.0} ${base.c.d} ${other.e} ${base.b} ${base.c}"
floats: {small: 1e-5, big: 1e22, round: 100000.0, text: "${.small} ${.big} ${.round}"}
deep: {er: {up: "${...which}", list: ["${..up}"]}}
escaped: ['\${a}', '\\${which}', 'a\b\\c', '$', '${which}}', '$${which}']
again: ${escaped.0}
numbers: ["${multiply:${base.a}, 3}", "${multiply:1.5,2}", "${divide_ceil:7,2}", "${divide_floor:-7,2}"]
environment: ["${oc.env:BRAISE_TEST_VALUE}", "${oc.env:BRAISE_UNSET,3}", "${oc.env:BRAISE_UNSET,null}"]
selected:
  - ${oc.select:base.a,9}
  - ${oc.select:base.z}
  - ${oc.select:needed,fallback}
  - ${oc.select:other.e,9}
  - ${oc.select:z,[1, a b, {k:${which}}]}
  - ${oc.select:z,'q, ${which} \' ${oc.select:z,"in"}'}
  - ${oc.select:z, a\,b ${which} }
needed: ???
"""
    assert_agrees(braise, write_files(tmp_path, {"config.yaml": text}))


GROUPS = {
    "config.yaml": """
defaults:
  - shared
  - db: small
  - server: web
  - optional extras: absent
  - db@backup: big
  - plugins: [one, two]
  - later: null
  - _self_
  - last/word
db: {user: root}
chosen: ${hydra:runtime.choices.db} ${hydra:runtime.choices.server/cache}
""",
    "shared.yaml": "db: {user: nobody, shared: true}\nlast: {word: early}\n",
    "db/small.yaml": "size: 1\nuser: small\nport: ???\n",
    "db/big.yaml": "defaults: [small]\nsize: 100\nuser: ???\n",
    "server/web.yaml": "defaults:\n  - cache: memory\n  - /db@store: small\n  - parts/tls@_here_\nport: 80\n",
    "server/parts/tls.yaml": "tls: true\nport: 443\n",
    "server/cache/memory.yaml": "kind: memory\n",
    "server/cache/disk.yaml": "\n#@package storage.cache\nkind: disk\n",
    "plugins/one.yaml": "# After a comment, this is no header:\n# @package lost\none: 1\nlast: one\n",
    "plugins/two.yaml": "two: 2\nlast: two\n",
    "later/now.yaml": "at: now\n",
    "last/word.yaml": "word: late\n",
    "experiment/fast.yaml": "# @package _global_\ndefaults:\n  - override /db: big\n"
    "  - override /server/cache: disk\ndb: {size: 7}\n",
    "linked.yaml": "plain: {a: 1, b: 2}\nnear: {one: '${plain}', two: '${.one}', three: '${..plain}'}\n",
    "relinked.yaml": "defaults: [linked, _self_]\nnear: {two: {b: 3}}\n",
    "tuned.yaml": "defaults:\n  - config\n  - experiment: fast\n  - _self_\n",
    "moved.yaml": "defaults:\n  - db@_global_: small\n  - server@a.b: web\n  - _self_\n",
}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("config", []),
        ("config", ["db=big", "db@backup=small", "server/cache=disk", "later=now"]),
        ("config", ["db@server.store=big", "plugins=[two,one]", "~db@backup"]),
        ("config", ["db={size:3}", "+db@third=big"]),
        ("config", ["+experiment=fast"]),
        ("config", ["+experiment=fast", "db=small"]),
        ("relinked", ["near={three:{a:5}}", "plain.a=9"]),
        ("tuned", []),
        ("tuned", ["db=small.yaml"]),
        ("moved", ["db@_global_=big", "server/cache@a.b.cache=disk"]),
    ],
)
def test_defaults_lists(braise, tmp_path, name, overrides):
    assert_agrees(braise, write_files(tmp_path, GROUPS), overrides, name)


def test_parts_on_the_roots_search_path(braise, tmp_path, monkeypatch):
    """Some releases of upstream's v2 compose their recipes in this way."""
    root = "defaults: [_self_, {recipes: tuning/mine}]\nhydra: {searchpath: ['file://all/recipes/tuning']}\n"
    files = {
        "config.yaml": root,
        "first.yaml": "# @package recipes\nfound: beside the root\n",
        "recipes/tuning/first.yaml": "# @package recipes\nfound: on the path\n",
        "recipes/tuning/mine.yaml": "defaults: [/first, /shared/rate, /shared/bare]\nargs: {seed: 1}\n",
        "recipes/tuning/shared/rate.yaml": "# @package recipes.args\nrate: 0.5\nseed: 2\n",
        "recipes/tuning/shared/bare.yaml": "depth: 3\n",
    }
    folder = write_files(tmp_path / "clone/all", files)
    monkeypatch.chdir(folder.parent)
    assert_agrees(braise, folder)
    assert braise.json("config", "--config-path", folder)["recipes"]["args"] == {"rate": 0.5, "seed": 1}
