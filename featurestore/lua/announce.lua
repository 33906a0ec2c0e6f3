--include state
-- ARGV[2] is the new state. A version that stays served stays complete.
local new = cjson.decode(ARGV[2])
if state then
  if tonumber(state.sequence) > tonumber(new.sequence) then return 0 end
  for name, version in pairs(new.served) do
    version.complete = state.served[name] ~= nil and state.served[name].complete == true
  end
end
redis.call('SET', KEYS[1], cjson.encode(new))
return 1
