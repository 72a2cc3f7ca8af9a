from offmap_service.replica import throttle


def test_only_a_quick_run_of_empty_visits_slows_admission(monkeypatch):
    now, pacer = [0.0], throttle.Throttle()
    monkeypatch.setattr(throttle.time, "monotonic", lambda: now[0])
    pauses = []
    for _ in range(9):
        pauses.append(pacer.admission_pause())
        pacer.note_empty_visit()
    assert pauses == [0] * 8 + [0.1]
    now[0] += 2
    assert pacer.admission_pause() == 0


def test_a_step_of_countless_lists_is_refused_unparsed(service, agent):
    body = b'{"first": true, "observation": [' + b"[]," * 20_000 + b"[]]}"
    response = service.http.post(f"/v1/agents/{agent}/steps", content=body)
    assert response.status_code == 413
    assert "lists and objects" in response.json()["detail"]
