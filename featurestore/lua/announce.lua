--include state
-- ARGV[2] is the new state. A version that stays served stays complete, and keeps the sequence at which it began.
local new = cjson.decode(ARGV[2])
if state and tonumber(state.sequence) > tonumber(new.sequence) then return 0 end
for name, version in pairs(new.served) do
  local old = state and state.served[name] or {since = new.sequence}
  version.complete, version.since = old.complete == true, old.since
end
redis.call('SET', KEYS[1], cjson.encode(new))
return 1
