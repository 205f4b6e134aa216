"""What is taken for a credential, and what must stay readable. Every credential here is made up."""

import pytest

from whyhang.model.secret_strings import HIDDEN
from whyhang.model.secrets import known_secrets, scrub, scrub_arguments, scrub_source

SOURCE_LINES = [
    'password = "a planted phrase"',
    'HUB_TOKEN: str = "planted"; wait()',
    "db_pass      = 'planted'",
    'open_db(os.getenv("PGPASSWORD", "planted"))',
    'open_db(os.environ.get("S3_SECRET") or "planted")',
    'session.get(url, auth=("me", "planted"))',
    'session.get(url, auth=HTTPBasicAuth("me", "planted"))',
    "sign(body, secret=rb'planted')",
    'open_db(user="me", pwd="planted")',
    'open_db(password="it\'s \\"planted\\", this")',
    'open_db(password="""planted " planted""")',
    'open_db(password="one" "planted")',
    'open_db(password="<planted7>")',
    'open_db(password="planted and cut sho',
    'mail.login("me", "planted")',
    'Client(apiKey="planted")',
    'SIGNING_KEY = "planted"',
    'api_keys = ["planted", "planted-too"]',
    'access_tokens = {"planted7": "admin"}',
    'if given_password == "planted":',
    'headers = {"X-Api-Key": "planted"}',
    'headers["Authorization"] = f"Token planted{suffix}"',
    'os.environ["HF_TOKEN"] = "planted"',
    'subprocess.run(["push", "--token", "planted"])',
    'os.system("push --password planted --all")',
    'os.system("sshpass -p planted scp a b:")',
    "login(key='planted0123')",
    'fetch("s3://user:planted@bucket/key")',
]
MESSAGES = [
    "HF_TOKEN=planted",
    "{'api_key': 'planted'}",
    '{\\"password\\": \\"planted\\"}',
    "password   :   planted",
    "Server=db;Uid=me;Pwd=planted;",
    "Authorization: Bearer planted0123",
    "Authorization: Token planted0123",
    "postgres://user:plan/ted@planted@host/db",
    "https://a/x,https://user:planted@b/y",
    "https://host/data?next=https://other&signature=planted",
    "train.py --hub-token planted --lr 1",
    "invalid key hf_planted0123456789abcdef",
    "wrong password planted2024 for me",
    "Incorrect API key provided: planted0123",
    "couldn't use the token 'planted', it's too old",
    "AccountKey=planted==;EndpointSuffix=core",
    "-----BEGIN RSA PRIVATE KEY-----\nplanted\n-----END RSA PRIVATE KEY-----",
    "Command '['push', '--password', 'a planted phrase']' returned non-zero exit status 1.",
    "Command '('push', '--api-key', b'planted')' timed out after 5 seconds",
    "Command '['push', '--password', \"it's planted\"]' returned non-zero exit status 1.",
    "Command '['push', '--password', '-planted']' returned non-zero exit status 1.",
    "Command '['push', '--password=a planted phrase']' returned non-zero exit status 1.",
    "Command '['env', 'DB_PASSWORD=a planted phrase', 'push']' returned non-zero exit status 1.",
    "Command 'push --password 'a planted phrase' --all' returned non-zero exit status 1.",
    "Command '['docker', 'login', '-u', 'me', '-p', 'planted']' returned non-zero exit status 1.",
    "Command 'mysql -h db -pplanted' returned non-zero exit status 1.",
    "Command 'curl --user me:planted host' returned non-zero exit status 7.",
]
ORDINARY_SOURCE = [
    "if token == eos:",
    'if token == "<eos>" or token == "[SEP]":',
    "token = queue.get()",
    "next_token = logits.argmax(-1)",
    'tokenizer = AutoTokenizer.from_pretrained("gpt2", pad_token="PAD")',
    'generate("a prompt", max_tokens=4096, eos_token_id=2)',
    'token_ids = encode(text, padding="longest")',
    'print(f"loss per token {loss.item()}")',
    'token = batch["input_ids"][step].item()',
    'token = os.environ.get("HF_TOKEN")',
    'if os.environ["RANK"] == str(token):',
    'if "HF_TOKEN" in os.environ:',
    'sorted(items, key=len) + [store.get("ready")]',
    'load("train", cache_key="v2", text_key="caption", key_padding_mask=mask)',
    'run("backward", first_pass=True, author="me")',
    'subprocess.run(["mkdir", "-p", "out"])',
]
ORDINARY_MESSAGES = [
    "--max-tokens 4096 --tokenizer gpt2 --pad-token PAD",
    "tcp://127.0.0.1:29500",
    "pad_token_id=0",
    "KeyError: 'HF_TOKEN'",
    "loss per token: 2.31 on 'valid'",
    "forward pass: 'bfloat16' is not supported",
    "Missing key(s) in state_dict: 'embed_tokens.weight', 'cls_token'",
    "the ranks' token budget isn't the same",
    'File "/proj/auth/token.py", line 3, in refresh_token',
]


@pytest.mark.parametrize("line", SOURCE_LINES)
def test_a_credential_in_source_is_hidden(line):
    assert HIDDEN in scrub_source(line)
    assert "planted" not in scrub_source(line)


@pytest.mark.parametrize("text", [*MESSAGES, *SOURCE_LINES])
def test_a_credential_in_a_message_is_hidden(text):
    """A log's traceback quotes source too, and a report scrubs again what the evidence has."""
    assert HIDDEN in scrub(text)
    assert "planted" not in scrub(text)
    assert scrub(scrub(text)) == scrub(text)


@pytest.mark.parametrize("line", ORDINARY_SOURCE)
def test_ordinary_source_is_kept(line):
    assert scrub_source(line) == line


@pytest.mark.parametrize("text", [*ORDINARY_MESSAGES, *ORDINARY_SOURCE])
def test_an_ordinary_message_is_kept(text):
    assert scrub(text) == text


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ('db(getenv("DB_PASSWORD", "planted"), token=token)', 'db(getenv("DB_PASSWORD", "<hidden>"), token=token)'),
        ('post({"user": "me", "secret": "planted"})', 'post({"user": "<hidden>", "secret": "<hidden>"})'),
        ('print(f"token planted {loss.item()}")', 'print(f"<hidden>{loss.item()}")'),
        ("unlock(passcode=271828)  # it's planted", "unlock(passcode=<hidden>)  # <hidden>"),
        ('if check(password,\n         "planted"):', 'if check(password,\n         "<hidden>"):'),
    ],
)  # fmt: skip
def test_the_code_around_a_credential_stays(line, left):
    assert scrub_source(line) == left


def test_a_quoted_command_loses_only_its_secrets():
    said = "Command '['push', '--token', '{}', '--to', 'db']' returned non-zero exit status 1."
    assert scrub(said.format("planted")) == said.format(HIDDEN)


def test_other_lines_of_a_message_keep_their_strings():
    assert scrub("no shard 'a'\nwith secret 'b'") == f"no shard 'a'\nwith secret '{HIDDEN}'"


def test_an_argument_is_hidden_wherever_it_comes_again():
    arguments = scrub_arguments(["--api-key", "planted", "--name", "run-planted", "--lr", "0.1"])
    assert arguments == ("--api-key", HIDDEN, "--name", f"run-{HIDDEN}", "--lr", "0.1")


def test_short_flags_take_a_password_only_in_their_own_programs():
    assert scrub_arguments(["/usr/bin/mysql", "-pabc", "-h", "db"]) == ("/usr/bin/mysql", f"-p{HIDDEN}", "-h", "db")
    assert scrub_arguments(["srun", "-p", "gpu"]) == ("srun", "-p", "gpu")


def test_a_password_that_is_the_word_itself_does_not_uncover_others():
    assert "planted" not in scrub("password='planted'", known_secrets({"POSTGRES_PASSWORD": "password"}))


@pytest.mark.parametrize(
    "piece", ["token=", "token ", "--token ", "secret'", '"\\', "://", "://a:", "eyJ-", "curl -u ", "pw f'{a", "aB"]
)
def test_a_huge_line_is_got_through(piece):
    """Work that grew with the square of the length would take hours."""
    line = piece * (300_000 // len(piece)) + "\npassword='planted'"
    assert "planted" not in scrub(line)
    assert scrub_source(line)
