-- wrk -s wrk.lua URL -- USER_COUNT [PAUSE_MS]. Each request is for a random user, in a visit of its own.
-- wrk calls `init`, `delay`, `request` and `done` by name.
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"

function init(arguments)
  user_count = tonumber(arguments[1])
  pause_ms = tonumber(arguments[2])
  request_count = 0
  if not pause_ms then
    delay = nil
  end
end

function delay()
  return math.floor(2 * pause_ms * math.random() + 0.5)
end

function request()
  request_count = request_count + 1
  local user = math.random(user_count)
  local body
  if wrk.path == "/feedback" then
    body = string.format('{"user":%d,"item":%d,"reward":%d}', user, math.random(1000), request_count % 2)
  else
    body = string.format('{"user":%d,"visit":"%d"}', user, request_count)
  end
  return wrk.format(nil, nil, nil, body)
end

function done(summary, latency)
  local failure_count = summary.errors.status + summary.errors.timeout + summary.errors.read
  local requests_per_second = 1e6 * summary.requests / summary.duration
  local p50_ms = latency:percentile(50) / 1000
  local p99_ms = latency:percentile(99) / 1000
  local template = '\n{"requests":%d,"rate":%.0f,"p50":%.1f,"p99":%.1f,"failed":%d}\n'
  io.write(string.format(template, summary.requests, requests_per_second, p50_ms, p99_ms, failure_count))
end
