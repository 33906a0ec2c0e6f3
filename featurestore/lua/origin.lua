-- ARGV[1] is the new origin. Each table's commit is a pair of its version and checksum, and never goes back.
local new = cjson.decode(ARGV[1])
pcall(function()
  -- This fails if the old origin is missing or damaged.
  for name, commit in pairs(cjson.decode(redis.call('GET', KEYS[1])).commits) do
    if not new.commits[name] or new.commits[name][1] < commit[1] then new.commits[name] = commit end
  end
end)
return redis.call('SET', KEYS[1], cjson.encode(new))
