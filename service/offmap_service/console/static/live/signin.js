// Asks for the operator token, which is kept until the tab is closed.
import { dropToken, hasToken, setToken } from "live/api.js";
import { h, setText } from "lib/dom.js";
import { refresh } from "live/feed.js";
import { heading } from "lib/parts.js";

export function signInView() {
  // A header can carry printable ASCII only, and so can a token.
  const token = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const failure = h("p.failure", { role: "alert" });

  function onsubmit(event) {
    event.preventDefault();
    setToken(token.value.trim());
    refresh();
  }

  const element = h(
    "form.card.signin",
    { onsubmit },
    heading("Sign in"),
    h("p", "This service needs its operator token, the value of ", h("code", "OFFMAP_OPERATOR_TOKEN"), "."),
    h("label.field", "Operator token", token),
    failure,
    h("button.primary", "Sign in"),
  );
  token.addEventListener("input", () => (dropToken(), setText(failure, "")));
  const refuse = (error) => setText(failure, hasToken() ? `Refused: ${error.message}.` : "");
  return { element, title: "Sign in", refuse, focus: () => token.focus() };
}
