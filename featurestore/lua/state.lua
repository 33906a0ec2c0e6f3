-- KEYS[1] is a partition's state and ARGV[1] the caller's warehouse. A script that refuses returns {reason}.
local is_valid, state = pcall(function()
  local found = cjson.decode(redis.call('GET', KEYS[1]))
  assert(found.format > 1 or (found.warehouse and tonumber(found.sequence) and type(found.served) == 'table'))
  return found
end)
if not is_valid then state = nil end
if state and state.format > 1 then return {'newer'} end
if state and state.warehouse ~= ARGV[1] then return {'foreign'} end
