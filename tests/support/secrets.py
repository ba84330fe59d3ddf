"""Made-up secrets, in the forms that redaction knows."""

import random
import string

chance = random.Random(7)


def made_up(length, letters=string.ascii_letters + string.digits):
    return "".join(chance.choices(letters, k=length))


TOKENS = [
    "hf_" + made_up(34),
    "AKIA" + made_up(16, string.ascii_uppercase),
    "ghp_" + made_up(36),
    "sk-proj-" + made_up(48),
    made_up(40, "0123456789abcdef"),
]
FORMS = [
    "https://maria:{}@store.example/bucket",
    "https://store.example/x?X-Amz-Signature={}&part=1",
    "Authorization: Bearer {}",
    "password={}",
    "AWS_SECRET_ACCESS_KEY={}",
    "{{'api_key': '{}'}}",
    "db_password: {}",
    "--hub-token {}",
]
PLAIN = [made_up(18) for _ in FORMS]
PLANTED = [*TOKENS, *(form.format(secret) for form, secret in zip(FORMS, PLAIN, strict=True))]
